"""A pretrained model and data to fine-tune it on. CREDITS.txt says where they come from."""

from pathlib import Path

MODEL = Path(__file__).with_name("clothes.tflite")
DATA = Path(__file__).with_name("new_camera.npz")

STORY = """\
This model learnt to tell ten kinds of clothing apart from ordinary pictures (Fashion-MNIST).
Now it runs behind a simulated new camera, whose pictures are mirrored and hazy, and it often errs.
It is fine-tuned on 2,000 pictures from that camera, and measured on 1,000 that it has never seen."""
