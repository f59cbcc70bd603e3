"""Small training sets and short runs, shared by the training tests and the processes that they start."""

import random

import tiny
import torch
from transformers import PrinterCallback, TrainerCallback

from openjev.data import Example
from openjev.packing_openjev import Batch
from openjev.questions_openjev import parse_request
from openjev.training import DecisionTrainer, DecisionTrainingArguments

WORDS = tiny.STATE.split()
WIDE = {"type": "choice", "instructions": "Which word?", "options": WORDS[:9]}
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
PLAIN_STEPS = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}


def example(state, questions, targets, **more):
    request = parse_request({"state": state, "questions": questions}, limits=False)
    answers = tuple(target.index(max(target)) for target in targets)
    return Example(request, tuple(map(tuple, targets)), answers, **more)


def mixed(count=8):
    """Rows that differ in their number of questions, their widths and their weights."""
    rng, rows = random.Random(0), []
    for index in range(count):
        questions = rng.sample([*tiny.QUESTIONS.values(), WIDE], 1 + index % 3)
        widths = [len(q.options) for q in parse_request({"state": "", "questions": questions}).questions]
        masses = [[rng.random() ** 3 for _ in range(width)] for width in widths]
        targets = [[mass / sum(row) for mass in row] for row in masses]
        rows.append(example(" ".join(rng.sample(WORDS, 5)), questions, targets, weight=1 + index % 4))
    return rows


def trainer(folder, model, rows, *, callbacks=None, eval_dataset=None, extra=None, **settings):
    args = DecisionTrainingArguments(str(folder), **QUIET | settings)
    result = DecisionTrainer(model, args, rows, eval_dataset, callbacks=callbacks, **extra or {})
    result.remove_callback(PrinterCallback)
    return result


def trained(*arguments, resume=None, **settings):
    run = trainer(*arguments, **settings)
    run.train(resume)
    return weights(run.model)


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def stepped_by_hand(model, rows, smoothing=0.0, rates=(0.1, 0.1)):
    """One step of SGD on the weighted mean cross-entropy, from one question at a time."""
    total = 0
    for row in rows:
        for reading, target in zip(model.encode(row.request).readings, row.targets, strict=True):
            target = (1 - smoothing) * torch.tensor(target) + smoothing / len(target)
            total -= row.weight * target @ model(Batch.of([reading])).logits[0].log_softmax(0)
    (total / sum(row.weight * len(row.targets) for row in rows)).backward()
    return {
        name: p.detach() - (0 if p.grad is None else rates["decision_head" in name] * p.grad)
        for name, p in model.named_parameters()
    }


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise KeyboardInterrupt
