"""One model over many devices: FSDP2 and tensor parallelism, for as long as it trains."""
