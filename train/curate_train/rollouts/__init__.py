"""Rows that the policy makes itself: sampled, rewarded, and dealt out as steps."""
