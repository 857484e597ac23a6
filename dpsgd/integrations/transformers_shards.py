"""The checkpoints of Hugging Face's trainer under FSDP, in which each rank writes its own safetensors file.

accelerate's own are either collected on rank 0, or unpickled when they are read.
"""

import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

from dpsgd.distributed.ranks import Ranks
from dpsgd.errors import CheckpointError
from dpsgd.integrations.saved_weights import BASE_WEIGHTS
from dpsgd.resume import shards
from dpsgd.resume.checkpoints import CheckpointFolder
from dpsgd.sharded_modules import reshard, sharded_modules
from dpsgd.training_state import TrainingState

FOLDER = "sharded"  # In the stock trainer's ``checkpoint-N``.

_WHOLE = "FULL_STATE_DICT"
# What a checkpoint may hold of a run. The first is what marks it as whole.
_SAVED = (
    "trainer_state.json",
    FOLDER,
    *BASE_WEIGHTS,
    "**/adapter_model.*",
    "adapter_config.json",
    "optimizer*",
    "scheduler.pt",
)


class ShardingTrainer(transformers.Trainer):
    """The stock trainer, but for how a sharded model's checkpoints are written and read.

    They resume on any number of ranks, or without FSDP. Any other checkpoint is left to the stock trainer.
    """

    _in_checkpoint: bool = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the whole model as ordinary safetensors. A sharded checkpoint has it only if that is asked."""
        if not self._is_sharded():
            super().save_model(output_dir, _internal_call)
        elif not self._in_checkpoint or self._keeps_whole_weights():
            with patch.object(self.accelerator.state.fsdp_plugin, "state_dict_type", _WHOLE):
                super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict and self._is_sharded():
            # Gathering gives tied weights a copy each, and Transformers 5.0 would load those untied.
            model: Any = self.model
            first_names: dict[int, str] = {}
            for name, parameter in model.named_parameters(remove_duplicate=False):
                first_name = first_names.setdefault(id(parameter), name)
                if name in state_dict and first_name in state_dict:
                    state_dict[name] = state_dict[first_name]
        super()._save(output_dir, state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with patch.object(self, "_in_checkpoint", True):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._is_sharded():
            super()._save_optimizer_and_scheduler(output_dir)
            return
        ranks = self._all_ranks()
        folder = CheckpointFolder(Path(output_dir, FOLDER))
        state = self._training_state().state()
        unsaved = self._unsaved_weights()
        state["model"] = {name: value for name, value in state["model"].items() if name not in unsaved}

        def make_folder() -> None:
            with folder.writing():
                folder.path.mkdir(parents=True, exist_ok=True)

        ranks.run_on_rank_zero(make_folder)
        hollow = shards.hollowed(state)
        hollow["shards"] |= shards.write(folder.path, state, self.state.global_step, ranks)
        ranks.run_on_rank_zero(lambda: folder.write(hollow))

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._is_sharded():  # It is a pickle, and no private step draws from those generators.
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if _has_shards(resume_from_checkpoint):  # The weights come with the optimizer's state.
            return
        self._refuse_accelerates_shards(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and _has_shards(checkpoint):
            self._training_state().load(self._read_shards(checkpoint))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _has_shards(checkpoint):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        checkpoint = self.state.best_model_checkpoint or ""
        if _has_shards(checkpoint):
            self._training_state().load_model(self._read_shards(checkpoint, optimizer=None))
        else:
            self._refuse_accelerates_shards(checkpoint)
            super()._load_best_model()

    def _read_shards(self, checkpoint: str, **left_out: None) -> shards.State:
        """Return a checkpoint's state, with this rank's part of each tensor, but for what is ``left_out``."""
        ranks = self._all_ranks()
        folder = CheckpointFolder(Path(checkpoint, FOLDER))
        training = self._training_state()
        reshard(training.model)
        state = ranks.run_on_rank_zero(folder.read)
        if state is None:
            raise CheckpointError(f"checkpoint {checkpoint} was cut short; give a whole one")
        unsaved = self._unsaved_weights()
        with_shapes = shards.with_shapes(state)
        difference = training.difference(with_shapes | {"model": unsaved | with_shapes["model"]})
        if difference:
            raise CheckpointError(
                f"checkpoint {checkpoint} is of another run: {difference}; make it as it was"
            )
        own = shards.read(state | left_out, training, folder.path, ranks)
        return own | {"model": OrderedDict(unsaved | own["model"])}

    def _refuse_accelerates_shards(self, checkpoint: str) -> None:
        if self.is_fsdp_enabled and _WHOLE not in str(self.accelerator.state.fsdp_plugin.state_dict_type):
            raise CheckpointError(
                f"checkpoint {checkpoint} has no folder {FOLDER!r}, and accelerate would unpickle it; set "
                f"fsdp_config's state_dict_type to {_WHOLE}"
            )

    def _unsaved_weights(self) -> dict[str, Any]:
        """Return the frozen base of a model of peft, which the stock trainer does not save either."""
        assert self.model is not None
        if not hasattr(self.model, "peft_config"):
            return {}
        frozen = {id(parameter) for parameter in self.model.parameters() if not parameter.requires_grad}
        weights = self.model.state_dict(keep_vars=True)
        return {name: value for name, value in weights.items() if id(value) in frozen}

    def _keeps_whole_weights(self) -> bool:
        args = self.args
        asked_for = isinstance(args.fsdp_config, dict) and args.fsdp_config.get("state_dict_type") == _WHOLE
        return asked_for or args.save_only_model or args.push_to_hub

    def _is_sharded(self) -> bool:
        return self.is_fsdp_enabled and bool(sharded_modules(self.model))

    def _all_ranks(self) -> Ranks:
        return Ranks(join=self.args.world_size > 1)

    def _training_state(self) -> TrainingState:
        assert self.model is not None
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # Inside accelerate's.
        return TrainingState(self.model, optimizer, self.lr_scheduler, average=None, callbacks=[])


def clear_checkpoint(folder: Path) -> None:
    """Remove what an earlier run has saved in a checkpoint's folder, which is about to be used again.

    Privacy:
        The stock trainer only overwrites, and weights are saved under several names. Another run's would
        otherwise stay beside this run's statement, and be loaded in place of its own.
    """
    for pattern in _SAVED:
        for path in list(folder.glob(pattern)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def _has_shards(checkpoint: str) -> bool:
    return Path(checkpoint, FOLDER).is_dir()
