"""`dapt train`: validate the run directory, and train one model or one for each fold."""

import logging
from contextlib import nullcontext

from dapt.config.recipe import Recipe
from dapt.console import is_main_process
from dapt.training.run_config import build_run_config
from dapt.training.run_directory import lock_directory, read_result, validate_run_directory
from dapt.training.run_record import read_run_record
from dapt.training.state import Scores

log = logging.getLogger(__name__)


def run_recipe(recipe: Recipe) -> Scores:
    """Return the validation scores of `recipe`, after training what is not finished yet."""
    is_main = is_main_process()
    # Corpora are built before the processes connect, so that no collective can time out.
    config = build_run_config(recipe)
    with lock_directory(recipe.output) if is_main else nullcontext():
        # Another run may have ended between reading the record and taking the lock.
        if config.record.identity is None and (record := read_run_record(recipe.output)).identity:
            config = build_run_config(recipe, record=record)
        validate_run_directory(config, writes_record=is_main)
        if (scores := read_result(recipe.output)) is not None:
            log.info("%s is finished, so nothing is trained.", recipe.output)
            return scores
        for task in config.tasks.values():
            log.info(task.format_summary())
        if config.lacks_soft_labels:
            from dapt.workflows.distillation import add_soft_labels

            config = add_soft_labels(config)

        from dapt.training.distributed import DistributedContext
        from dapt.training.trainer import Trainer

        context = DistributedContext(recipe.train)
        if not recipe.train.folds:
            return Trainer.from_latest_checkpoint(config, context).run_training()

        from dapt.workflows.cross_validation import CrossValidation
        from dapt.workflows.executor import InProcessRunner, run_workflow

        return run_workflow(CrossValidation(recipe, config.record, context), InProcessRunner())
