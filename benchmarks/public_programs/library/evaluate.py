"""A stand-in for Hugging Face's `evaluate`, which downloads its metrics. Every metric is the accuracy."""


class Accuracy:
    def __init__(self):
        self.matches = []

    def add_batch(self, predictions, references):
        self.matches += [int(one) == int(other) for one, other in zip(predictions, references, strict=True)]

    def compute(self, predictions=None, references=None):
        if predictions is not None:
            self.add_batch(predictions, references)
        matches, self.matches = self.matches, []
        accuracy = sum(matches) / max(len(matches), 1)
        return {"accuracy": accuracy, "f1": accuracy}


def load(*names, **options):
    return Accuracy()
