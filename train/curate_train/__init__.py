"""Fine-tuning, alignment and distillation on what a curate pipeline writes."""

from importlib import import_module
from typing import TYPE_CHECKING

from curate.errors import install_hint as _install_hint

if TYPE_CHECKING:
    from curate_train.adapters.adalora import AdaLoraConfig as AdaLoraConfig
    from curate_train.adapters.bottleneck import AdapterConfig as AdapterConfig
    from curate_train.adapters.bottleneck import AdapterPlacement as AdapterPlacement
    from curate_train.adapters.cache import LoraAdapterCache as LoraAdapterCache
    from curate_train.adapters.config import BiasMode as BiasMode
    from curate_train.adapters.config import PeftConfig as PeftConfig
    from curate_train.adapters.config import PeftType as PeftType
    from curate_train.adapters.dora import DoraConfig as DoraConfig
    from curate_train.adapters.dylora import DyLoraConfig as DyLoraConfig
    from curate_train.adapters.held import AdapterWeights as AdapterWeights
    from curate_train.adapters.ia3 import IA3Config as IA3Config
    from curate_train.adapters.loftq import LoftQConfig as LoftQConfig
    from curate_train.adapters.loftq import LoftQInitializer as LoftQInitializer
    from curate_train.adapters.loha import LohaConfig as LohaConfig
    from curate_train.adapters.lokr import LokrConfig as LokrConfig
    from curate_train.adapters.lora import InitLoraWeights as InitLoraWeights
    from curate_train.adapters.lora import LoraConfig as LoraConfig
    from curate_train.adapters.lora import LoraLayer as LoraLayer
    from curate_train.adapters.model import PeftModel as PeftModel
    from curate_train.adapters.prefix import PrefixTuningConfig as PrefixTuningConfig
    from curate_train.adapters.prompt import PromptTuningConfig as PromptTuningConfig
    from curate_train.adapters.prompt import PromptTuningInit as PromptTuningInit
    from curate_train.adapters.qlora import QLoraConfig as QLoraConfig
    from curate_train.adapters.vera import VeraConfig as VeraConfig
    from curate_train.data.batches import PackedSequence as PackedSequence
    from curate_train.data.batches import PaddingFreeBatch as PaddingFreeBatch
    from curate_train.data.loaders import CurriculumIterator as CurriculumIterator
    from curate_train.data.loaders import CurriculumSchedule as CurriculumSchedule
    from curate_train.data.loaders import LengthBucketingIterator as LengthBucketingIterator
    from curate_train.data.loaders import Loader as Loader
    from curate_train.data.loaders import WeightedDataMixer as WeightedDataMixer
    from curate_train.distillation.criteria import AttentionDistillationLoss as AttentionDistillationLoss
    from curate_train.distillation.criteria import DistillationKLLoss as DistillationKLLoss
    from curate_train.distillation.criteria import FeatureDistillationLoss as FeatureDistillationLoss
    from curate_train.distillation.stage import TeacherTargets as TeacherTargets
    from curate_train.graph.optimizer import GraphOptimizer as GraphOptimizer
    from curate_train.loop.accumulator import GradientAccumulator as GradientAccumulator
    from curate_train.loop.callbacks import Callback as Callback
    from curate_train.loop.callbacks import TrainingRun as TrainingRun
    from curate_train.loop.checkpoints import CheckpointManager as CheckpointManager
    from curate_train.loop.checkpoints import Restored as Restored
    from curate_train.loop.config import LoopConfig as LoopConfig
    from curate_train.loop.recompute import recomputing as recomputing
    from curate_train.models.counting import get_trainable_parameters as get_trainable_parameters
    from curate_train.models.counting import print_trainable_parameters as print_trainable_parameters
    from curate_train.models.loading import load_model as load_model
    from curate_train.models.loading import save_model as save_model
    from curate_train.models.scoring import load_reward_model as load_reward_model
    from curate_train.optim.adam8bit import Adam8bit as Adam8bit
    from curate_train.optim.blocks import dequantize_blocks as dequantize_blocks
    from curate_train.optim.blocks import quantize_blocks as quantize_blocks
    from curate_train.precision.deployment import quantize_for_deployment as quantize_for_deployment
    from curate_train.precision.float8 import float8_layers as float8_layers
    from curate_train.precision.float8_config import FP8Format as FP8Format
    from curate_train.precision.float8_config import FP8TrainingConfig as FP8TrainingConfig
    from curate_train.precision.float8_scales import FP8ScaleManager as FP8ScaleManager
    from curate_train.precision.policy import MixedPrecision as MixedPrecision
    from curate_train.precision.qat import fake_quantized as fake_quantized
    from curate_train.precision.scaler import LossScaler as LossScaler
    from curate_train.rewards.composite import CompositeRewardFunction as CompositeRewardFunction
    from curate_train.rewards.model import ModelRewardFunction as ModelRewardFunction
    from curate_train.rewards.rules import RuleBasedRewardFunction as RuleBasedRewardFunction
    from curate_train.rollouts.cached import CachedRollouts as CachedRollouts
    from curate_train.rollouts.interface import Completion as Completion
    from curate_train.rollouts.interface import RolloutPrompt as RolloutPrompt
    from curate_train.rollouts.interface import Rollouts as Rollouts
    from curate_train.rollouts.interface import Sampling as Sampling
    from curate_train.steering.annotator import AttributeAnnotator as AttributeAnnotator
    from curate_train.steering.attributes import Attribute as Attribute
    from curate_train.steering.conditioning import SteerLMTokenize as SteerLMTokenize
    from curate_train.steering.generation import SteerLM as SteerLM
    from curate_train.steering.predictor import AttributePredictorConfig as AttributePredictorConfig
    from curate_train.steering.predictor import AttributePredictorTrainer as AttributePredictorTrainer
    from curate_train.steering.predictor import load_attribute_predictor as load_attribute_predictor
    from curate_train.trainers.alignment import RLAlignmentConfig as RLAlignmentConfig
    from curate_train.trainers.alignment import RLAlignmentPipeline as RLAlignmentPipeline
    from curate_train.trainers.alignment import TrainerType as TrainerType
    from curate_train.trainers.distillation import DistillationConfig as DistillationConfig
    from curate_train.trainers.distillation import DistillationTrainer as DistillationTrainer
    from curate_train.trainers.grpo import DAPOConfig as DAPOConfig
    from curate_train.trainers.grpo import DAPOTrainer as DAPOTrainer
    from curate_train.trainers.grpo import DrGRPOConfig as DrGRPOConfig
    from curate_train.trainers.grpo import DrGRPOTrainer as DrGRPOTrainer
    from curate_train.trainers.grpo import GRPOConfig as GRPOConfig
    from curate_train.trainers.grpo import GRPOTrainer as GRPOTrainer
    from curate_train.trainers.grpo import GSPOConfig as GSPOConfig
    from curate_train.trainers.grpo import GSPOTrainer as GSPOTrainer
    from curate_train.trainers.ppo import PPOConfig as PPOConfig
    from curate_train.trainers.ppo import PPOTrainer as PPOTrainer
    from curate_train.trainers.preference import DPOConfig as DPOConfig
    from curate_train.trainers.preference import DPOLossType as DPOLossType
    from curate_train.trainers.preference import DPOTrainer as DPOTrainer
    from curate_train.trainers.preference import KTOConfig as KTOConfig
    from curate_train.trainers.preference import KTOTrainer as KTOTrainer
    from curate_train.trainers.preference import ORPOConfig as ORPOConfig
    from curate_train.trainers.preference import ORPOTrainer as ORPOTrainer
    from curate_train.trainers.preference import SimPOConfig as SimPOConfig
    from curate_train.trainers.preference import SimPOTrainer as SimPOTrainer
    from curate_train.trainers.pretraining import ContinuedPretrainingWorkflow as ContinuedPretrainingWorkflow
    from curate_train.trainers.reward import RewardModelConfig as RewardModelConfig
    from curate_train.trainers.reward import RewardModelTrainer as RewardModelTrainer
    from curate_train.trainers.sft import SFTConfig as SFTConfig
    from curate_train.trainers.sft import SFTTrainingPipeline as SFTTrainingPipeline
    from curate_train.trainers.vlm import VlmGRPOConfig as VlmGRPOConfig
    from curate_train.trainers.vlm import VlmGRPOTrainer as VlmGRPOTrainer
    from curate_train.transfer.config import FineTuneConfiguration as FineTuneConfiguration
    from curate_train.transfer.helper import TransferLearningHelper as TransferLearningHelper
    from curate_train.transfer.learning import TransferLearning as TransferLearning

# Each name loads on first use: torch and transformers take seconds to import.
_HOMES = {
    "AdaLoraConfig": "adapters.adalora",
    "Adam8bit": "optim.adam8bit",
    "AdapterConfig": "adapters.bottleneck",
    "AdapterPlacement": "adapters.bottleneck",
    "AdapterWeights": "adapters.held",
    "AttentionDistillationLoss": "distillation.criteria",
    "Attribute": "steering.attributes",
    "AttributeAnnotator": "steering.annotator",
    "AttributePredictorConfig": "steering.predictor",
    "AttributePredictorTrainer": "steering.predictor",
    "BiasMode": "adapters.config",
    "CachedRollouts": "rollouts.cached",
    "Callback": "loop.callbacks",
    "CheckpointManager": "loop.checkpoints",
    "Completion": "rollouts.interface",
    "CompositeRewardFunction": "rewards.composite",
    "ContinuedPretrainingWorkflow": "trainers.pretraining",
    "CurriculumIterator": "data.loaders",
    "CurriculumSchedule": "data.loaders",
    "DAPOConfig": "trainers.grpo",
    "DAPOTrainer": "trainers.grpo",
    "DPOConfig": "trainers.preference",
    "DPOLossType": "trainers.preference",
    "DPOTrainer": "trainers.preference",
    "DistillationConfig": "trainers.distillation",
    "DistillationKLLoss": "distillation.criteria",
    "DistillationTrainer": "trainers.distillation",
    "DoraConfig": "adapters.dora",
    "DrGRPOConfig": "trainers.grpo",
    "DrGRPOTrainer": "trainers.grpo",
    "DyLoraConfig": "adapters.dylora",
    "FP8Format": "precision.float8_config",
    "FP8ScaleManager": "precision.float8_scales",
    "FP8TrainingConfig": "precision.float8_config",
    "FeatureDistillationLoss": "distillation.criteria",
    "FineTuneConfiguration": "transfer.config",
    "GRPOConfig": "trainers.grpo",
    "GRPOTrainer": "trainers.grpo",
    "GSPOConfig": "trainers.grpo",
    "GSPOTrainer": "trainers.grpo",
    "GradientAccumulator": "loop.accumulator",
    "GraphOptimizer": "graph.optimizer",
    "IA3Config": "adapters.ia3",
    "InitLoraWeights": "adapters.lora",
    "KTOConfig": "trainers.preference",
    "KTOTrainer": "trainers.preference",
    "LengthBucketingIterator": "data.loaders",
    "Loader": "data.loaders",
    "LoftQConfig": "adapters.loftq",
    "LoftQInitializer": "adapters.loftq",
    "LohaConfig": "adapters.loha",
    "LokrConfig": "adapters.lokr",
    "LoopConfig": "loop.config",
    "LoraAdapterCache": "adapters.cache",
    "LoraConfig": "adapters.lora",
    "LoraLayer": "adapters.lora",
    "LossScaler": "precision.scaler",
    "MixedPrecision": "precision.policy",
    "ModelRewardFunction": "rewards.model",
    "ORPOConfig": "trainers.preference",
    "ORPOTrainer": "trainers.preference",
    "PPOConfig": "trainers.ppo",
    "PPOTrainer": "trainers.ppo",
    "PackedSequence": "data.batches",
    "PaddingFreeBatch": "data.batches",
    "PeftConfig": "adapters.config",
    "PeftModel": "adapters.model",
    "PeftType": "adapters.config",
    "PrefixTuningConfig": "adapters.prefix",
    "PromptTuningConfig": "adapters.prompt",
    "PromptTuningInit": "adapters.prompt",
    "QLoraConfig": "adapters.qlora",
    "RLAlignmentConfig": "trainers.alignment",
    "RLAlignmentPipeline": "trainers.alignment",
    "Restored": "loop.checkpoints",
    "RewardModelConfig": "trainers.reward",
    "RewardModelTrainer": "trainers.reward",
    "RolloutPrompt": "rollouts.interface",
    "Rollouts": "rollouts.interface",
    "RuleBasedRewardFunction": "rewards.rules",
    "SFTConfig": "trainers.sft",
    "SFTTrainingPipeline": "trainers.sft",
    "Sampling": "rollouts.interface",
    "SimPOConfig": "trainers.preference",
    "SimPOTrainer": "trainers.preference",
    "SteerLM": "steering.generation",
    "SteerLMTokenize": "steering.conditioning",
    "TeacherTargets": "distillation.stage",
    "TrainerType": "trainers.alignment",
    "TrainingRun": "loop.callbacks",
    "TransferLearning": "transfer.learning",
    "TransferLearningHelper": "transfer.helper",
    "VeraConfig": "adapters.vera",
    "VlmGRPOConfig": "trainers.vlm",
    "VlmGRPOTrainer": "trainers.vlm",
    "WeightedDataMixer": "data.loaders",
    "dequantize_blocks": "optim.blocks",
    "fake_quantized": "precision.qat",
    "float8_layers": "precision.float8",
    "get_trainable_parameters": "models.counting",
    "load_attribute_predictor": "steering.predictor",
    "load_model": "models.loading",
    "load_reward_model": "models.scoring",
    "print_trainable_parameters": "models.counting",
    "quantize_blocks": "optim.blocks",
    "quantize_for_deployment": "precision.deployment",
    "recomputing": "loop.recompute",
    "save_model": "models.loading",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'curate_train' has no attribute {name!r}")
        try:
            return getattr(import_module(f"curate_train.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers", "safetensors"):
                raise
            raise ModuleNotFoundError(f"Training needs {error.name}. {_install_hint('train')}") from error

    def __dir__() -> list[str]:
        return __all__
