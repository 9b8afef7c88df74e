import numpy as np
import pytest
import torch

from evolens.data.frames import Frames
from evolens.training.batches import Batches, Sampler

CPU = torch.device("cpu")


def create_frames(count):
    rows = np.arange(count)
    return Frames(rows.astype(np.uint8).reshape(-1, 1, 1, 1), rows % 2, rows, [""] * count)


@pytest.mark.parametrize("count", [2, 3, 17, 33])
@pytest.mark.parametrize("world", [1, 2, 3])
def test_shards_cover_the_split(count, world):
    data = create_frames(count)

    def load_shards(sampler):
        return [list(Batches(data, 4, CPU, (rank, world), sampler)) for rank in range(world)]

    scored = [batch for shard in load_shards(None) for batch in shard]
    assert sorted(torch.cat([batch[2] for batch in scored]).tolist()) == list(range(count))
    for images, labels, indices in scored:
        assert images.flatten().tolist() == indices.tolist()
        assert labels.tolist() == (indices % 2).tolist()
    trained = load_shards(Sampler(torch.tensor(data.labels)))
    assert len({len(shard) for shard in trained}) == 1
    assert len({batch.images.shape for shard in trained for batch in shard}) == 1
    assert {int(i) for shard in trained for batch in shard for i in batch[2]} == set(range(count))


def test_no_training_batch_is_a_single_image():
    for count in range(2, 20):
        data = create_frames(count)
        batches = Batches(data, 2, CPU, image_sampler=Sampler(torch.tensor(data.labels)))
        assert min(len(batch[1]) for batch in batches) >= 2


def test_balance_equalizes_class_frequencies():
    labels = torch.tensor([0] * 900 + [1] * 100)
    for balance, rare in ((0, 100), (0.5, 250), (1, 500)):
        assert labels[Sampler(labels, balance).sample_indices(0)].sum() == pytest.approx(
            rare, abs=25
        )


def test_each_epoch_draws_a_new_deterministic_subset():
    sampler = Sampler(torch.zeros(100, dtype=torch.long), fraction=0.8)
    first, second = set(sampler.sample_indices(0).tolist()), set(sampler.sample_indices(1).tolist())
    assert len(first) == len(second) == 80
    assert first != second
    assert torch.equal(sampler.sample_indices(1), sampler.sample_indices(1))
