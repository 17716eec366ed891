"""Raw files to deduplicated, decontaminated, packed training data."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from curate.engine.summary import Summary
    from curate.errors import CurateError, InputError
    from curate.executors.ray import RayExecutor
    from curate.generation.endpoint import Endpoint
    from curate.io.read import read
    from curate.ledger import Ledger
    from curate.minhasher import MinHasher
    from curate.pipeline import Pipeline
    from curate.stage import Stage
    from curate.stages.blocklists import DomainBlocklistFilter, WordBlocklistFilter
    from curate.stages.boilerplate import BoilerplateRemover
    from curate.stages.bucket import LengthBucketer
    from curate.stages.c4 import C4Filter
    from curate.stages.classifier import ClassifierFilter, ToxicityFilter
    from curate.stages.decontaminate import NGramDecontaminator
    from curate.stages.difficulty import ColumnDifficultyScorer, LengthDifficultyScorer
    from curate.stages.exact_dedup import ExactDeduplicator
    from curate.stages.extract import MainContentExtractor
    from curate.stages.fineweb import FineWebFilter
    from curate.stages.formatter import InstructionDataFormatter
    from curate.stages.functions import Filter, Map
    from curate.stages.generate import Generate
    from curate.stages.gopher import GopherQualityFilter, GopherRepetitionFilter
    from curate.stages.language import LanguageFilter
    from curate.stages.near_dedup import TextDeduplicator
    from curate.stages.pack import SequencePacker
    from curate.stages.perplexity import PerplexityDifficultyScorer
    from curate.stages.pii import PiiRedactor
    from curate.stages.repair import TextRepairer
    from curate.stages.sample import ClassBalancer, Sampler
    from curate.stages.semantic_decontaminate import SemanticDecontaminator
    from curate.stages.semantic_dedup import SemanticDeduplicator
    from curate.stages.shuffle import Shuffler
    from curate.stages.split import StratifiedSplitter
    from curate.stages.text_quality import TextQualityFilter
    from curate.stages.tokenize import Tokenize
    from curate.tokens.template import ChatTemplate
    from curate.verification import verify

__version__ = "0.1.0"

# Each name loads on first use: Arrow and Numba take a second to import.
_HOMES = {
    "BoilerplateRemover": "stages.boilerplate",
    "C4Filter": "stages.c4",
    "ChatTemplate": "tokens.template",
    "ClassBalancer": "stages.sample",
    "ClassifierFilter": "stages.classifier",
    "ColumnDifficultyScorer": "stages.difficulty",
    "CurateError": "errors",
    "DomainBlocklistFilter": "stages.blocklists",
    "Endpoint": "generation.endpoint",
    "ExactDeduplicator": "stages.exact_dedup",
    "Filter": "stages.functions",
    "FineWebFilter": "stages.fineweb",
    "Generate": "stages.generate",
    "GopherQualityFilter": "stages.gopher",
    "GopherRepetitionFilter": "stages.gopher",
    "InputError": "errors",
    "InstructionDataFormatter": "stages.formatter",
    "LanguageFilter": "stages.language",
    "Ledger": "ledger",
    "LengthBucketer": "stages.bucket",
    "LengthDifficultyScorer": "stages.difficulty",
    "MainContentExtractor": "stages.extract",
    "Map": "stages.functions",
    "MinHasher": "minhasher",
    "NGramDecontaminator": "stages.decontaminate",
    "PerplexityDifficultyScorer": "stages.perplexity",
    "PiiRedactor": "stages.pii",
    "Pipeline": "pipeline",
    "RayExecutor": "executors.ray",
    "Sampler": "stages.sample",
    "SemanticDecontaminator": "stages.semantic_decontaminate",
    "SemanticDeduplicator": "stages.semantic_dedup",
    "SequencePacker": "stages.pack",
    "Shuffler": "stages.shuffle",
    "Stage": "stage",
    "StratifiedSplitter": "stages.split",
    "Summary": "engine.summary",
    "TextDeduplicator": "stages.near_dedup",
    "TextQualityFilter": "stages.text_quality",
    "TextRepairer": "stages.repair",
    "Tokenize": "stages.tokenize",
    "ToxicityFilter": "stages.classifier",
    "WordBlocklistFilter": "stages.blocklists",
    "read": "io.read",
    "verify": "verification",
}

__all__ = [
    "BoilerplateRemover",
    "C4Filter",
    "ChatTemplate",
    "ClassBalancer",
    "ClassifierFilter",
    "ColumnDifficultyScorer",
    "CurateError",
    "DomainBlocklistFilter",
    "Endpoint",
    "ExactDeduplicator",
    "Filter",
    "FineWebFilter",
    "Generate",
    "GopherQualityFilter",
    "GopherRepetitionFilter",
    "InputError",
    "InstructionDataFormatter",
    "LanguageFilter",
    "Ledger",
    "LengthBucketer",
    "LengthDifficultyScorer",
    "MainContentExtractor",
    "Map",
    "MinHasher",
    "NGramDecontaminator",
    "PerplexityDifficultyScorer",
    "PiiRedactor",
    "Pipeline",
    "RayExecutor",
    "Sampler",
    "SemanticDecontaminator",
    "SemanticDeduplicator",
    "SequencePacker",
    "Shuffler",
    "Stage",
    "StratifiedSplitter",
    "Summary",
    "TextDeduplicator",
    "TextQualityFilter",
    "TextRepairer",
    "Tokenize",
    "ToxicityFilter",
    "WordBlocklistFilter",
    "read",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'curate' has no attribute {name!r}")
        return getattr(import_module(f"curate.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
