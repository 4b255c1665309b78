"""Fine-tunes a fully quantized classifier, and writes it in the same int8 scheme. No float model is needed.

python recipes/finetune_int8.py model_int8.tflite data.npz tuned_int8.tflite

Float arrays are real values, and int8 arrays are quantized ones.
"""

import argparse

import onert_train as ot
from onert_train.data import load_data

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("out")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()

model = ot.load(arguments.model)
train, test = load_data(arguments.data, model)
if test is None:
    train, test = train.split(0.2)

# Training simulates the rounding, and moves the activations' ranges along with the weights.
trainer = ot.Trainer(model, loss="sparse_categorical_crossentropy", optimizer=ot.optimizers.Adam(1e-3))
trainer.fit(train, epochs=arguments.epochs, validation=test)
# These scores are those of the integers in the file.
print(f"{arguments.out} has {trainer.export(arguments.out, validation=test)}")
