import pytest
import torch
import torch.nn.functional as F

from evolens.core.card import Card
from evolens.core.decoding import Preprocessing
from evolens.training.losses import compute_distillation_loss, compute_losses, flag_normal

CLASSES = ("crack", "ok", "dent")
CARD = Card(CLASSES, CLASSES, "ok", Preprocessing(8, 8), task="multilabel")


def test_label_matrix_gets_a_binary_loss_for_each_fault_against_the_normal_class():
    logits = torch.tensor([[7.0, 5, 8], [7, 5, 8]])
    targets = torch.tensor([[True, False, True], [False, True, False]])
    odds = torch.tensor([2.0, 3])
    expected = [F.softplus(-odds).sum().item(), F.softplus(odds).sum().item()]
    assert compute_losses(logits, CARD, targets).tolist() == pytest.approx(expected)
    assert flag_normal(CARD, targets).tolist() == [False, True]


def test_other_fault_weight_applies_only_to_the_unlabelled_faults_of_faulty_images():
    logits, labels = torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 1])
    compute_losses(logits, CARD, labels, other_fault_weight=0.25).sum().backward()
    assert logits.grad[:, [0, 2]].tolist() == [[-0.5, 0.125], [0.5, 0.5]]


def test_multilabel_distillation_matches_each_fault_not_their_softmax():
    teacher_logits = torch.tensor([[9.0, 1, 12]])
    logits = (teacher_logits + 4).requires_grad_()
    compute_distillation_loss(logits, CARD, teacher_logits).backward()
    assert logits.grad.abs().max() < 1e-6
