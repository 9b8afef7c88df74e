"""The data that a search sends to its workers."""

from evolens.training.datamodule import ImageData
from evolens.workflows import search
from evolens.workflows.search_cli import parse_search_config


def test_mnist_candidates_train_with_the_digits_policy(monkeypatch):
    monkeypatch.setattr(search, "LocalWorkers", list)
    config = parse_search_config([], ["--workers", "1", "--trainer.accelerator", "cpu"])
    (evaluator,) = search.start_workers(config, config.data.load())
    assert ImageData(**config.data_arguments).set_dataset(evaluator.dataset).policy == "digits"
    assert set(evaluator.dataset.splits) == {"train", "val"}
