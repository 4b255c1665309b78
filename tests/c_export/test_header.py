"""The header's macros, as a C compiler reads them."""

import subprocess

import numpy as np

import onert_train as ot
from tests.formats.test_quantized_tflite import network
from tests.support import classifier_trainer, small_classifier

NAMES = ["猫1", '*/ "a\\', "??/\n#error" + "é" * 90]


def printed(model, folder, *lines):
    ot.export_c(classifier_trainer(model), folder, name="m")
    body = "".join(f"printf({line}); putchar(0);" for line in lines)
    source = f'#include <stdio.h>\n#include "m_train.h"\nint main(void) {{ {body} }}'
    compiler = ["gcc", "-std=c11", "-Wall", "-Wpedantic", "-Werror", "-I", folder, "-xc", "-"]
    subprocess.run([*compiler, "-o", folder / "shows"], input=source, text=True, check=True)
    return subprocess.check_output([folder / "shows"]).decode().split("\0")[:-1]


def test_users_text_stays_text_and_lists_stay_whole(tmp_path):
    recorded = {"columns": NAMES, "window": 4, "mean": list(range(200)), "offset": -1, "a b*/": {"c": None}}
    found = printed(
        small_classifier().with_classes(NAMES).with_preprocessing(recorded | {"a_b__": 2, "sample_rate": 50}),
        tmp_path,
        *(f'"%s", (const char *[M_CLASS_COUNT])M_CLASS_NAMES[{at}]' for at in range(3)),
        '"%s", (const char *[M_PREPROCESSING_COLUMNS_COUNT])M_PREPROCESSING_COLUMNS[2]',
        '"%g %d", (float[])M_PREPROCESSING_MEAN[199], M_PREPROCESSING_MEAN_COUNT',
        '"%g %g", 1-M_PREPROCESSING_OFFSET, M_PREPROCESSING_SCALE',
        '"%s %d %d", M_PREPROCESSING_A_B__, M_PREPROCESSING_A_B___, M_PREPROCESSING_SAMPLE_RATE',
    )
    assert found == [*NAMES, NAMES[2], "199 200", "2 1", '{"c": null} 2 50']


def test_a_front_end_and_a_quantized_input_are_spelled_out(tmp_path):
    model = ot.load(network("int8").save(tmp_path / "int8.tflite"))
    recorded = {"resize": "crop", "size": [6, 5], "channels": 3}
    found = printed(
        model.with_preprocessing(recorded),
        tmp_path / "image",
        '"%.9g %d", M_INPUT_SCALE, M_INPUT_ZERO_POINT',
        '"%s %d", M_PREPROCESSING_CHANNEL_ORDER, (int[])M_PREPROCESSING_SIZE[1]',
    )
    assert found == [f"{np.float32(4.1 / 255):.9g} -4", "rgb 5"]
    b = ot.Builder()
    model = b.finish(b.dense(b.flatten(b.input([1, 9, 20])), 3, activation="softmax"))
    settings = ("CLIP_SAMPLES", "FRONT_END_FFT", "FRONT_END_BANDS", "FRONT_END_FRAMES")
    found = printed(
        model.with_preprocessing({"front_end": "log-mel:hop=100,high=0", "sample_rate": 8000}),
        tmp_path / "sound",
        *(f'"%d", M_PREPROCESSING_{name}' for name in settings),
        '"%g", M_PREPROCESSING_FRONT_END_HIGH',
    )
    assert found == ["1200", "512", "20", "9", "4000"]
