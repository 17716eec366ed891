import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from curate import InstructionDataFormatter, Pipeline, Tokenize, read
from curate.errors import InputError, SchemaError, SettingError
from curate_train import LoraConfig, PeftModel, load_model
from curate_train.vision.images import decoded
from tiny_vlms import picture, plain_inputs, trainer, vlm

pytestmark = pytest.mark.usefixtures("no_reports")
SEEN = "<fake_token_around_image> <global-img> <image> <image> <image> <image> <fake_token_around_image>"
RED, BLUE = picture("red"), picture("blue", size=(20, 10))


def given(data, **settings):
    """Each row's prompt as the model gets it, and the pixels that the reward gets."""
    model, found = vlm(), []

    def reward(prompt_ids, images):
        found.append((model.tokenizer.decode(prompt_ids), [each.tobytes() for each in images]))
        return 0

    trainer(model, {"reward": reward}, group_size=2, max_new_tokens=1, **settings).evaluate(data)
    return [(text.removeprefix("<user> ").removesuffix(" <end> <assistant>"), images) for text, images in found[::2]]


def pixels(*files):
    return [Image.open(io.BytesIO(each)).tobytes() for each in files]


def asking(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def written(folder, rows):
    (folder / "pictures").mkdir(parents=True)
    (folder / "pictures/red.png").write_bytes(RED)
    (folder / "pictures/blue.png").write_bytes(BLUE)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Pipeline(read(folder / "rows.jsonl"), [InstructionDataFormatter()])


def test_images_go_from_raw_files_to_the_model_and_the_reward(tmp_path):
    inline = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(BLUE).decode()}}
    rows = [
        {"prompt": asking("is", {"type": "image", "path": "pictures/red.png"}, "and", inline)},
        {"prompt": "what is <image>", "images": ["pictures/blue.png"]},
        {"prompt": "what colour", "images": [str(tmp_path / "raw/pictures/red.png")]},
        {"prompt": "what is red"},
    ]
    written(tmp_path / "raw", rows).run(tmp_path / "out", workers=1)
    assert given(tmp_path / "out") == [
        (f"is {SEEN} and {SEEN}", pixels(RED, BLUE)),
        (f"what is {SEEN}", pixels(BLUE)),
        (f"{SEEN} what colour", pixels(RED)),
        ("what is red", []),
    ]
    assert given([{"prompt": "is", "images": "red.png"}], image_root=tmp_path / "raw/pictures")[0][1] == pixels(RED)


def test_a_dataset_of_pillow_images():
    import datasets

    rows = datasets.Dataset.from_dict({"prompt": ["what"], "images": [[Image.open(io.BytesIO(RED))]]})
    assert given(rows) == [(f"{SEEN} what", pixels(RED))]


def test_text_that_spells_a_control_token_stays_text(caplog):
    assert given([{"prompt": "what is <image>", "images": []}]) == [("what is < image >", [])]
    assert "has no images, so <image> in its prompt stays text" in caplog.text
    rows = [{"prompt": asking("is <image>", {"type": "image"}, "this <end> <global-img>"), "images": [RED]}]
    assert given(rows)[0][0] == f"is < image > {SEEN} this < <unk> > < <unk> <unk> <unk> >"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["pictures/red.png", "gone.png"]}, r"image 2 cannot be read from .*gone\.png: there is no such"),
        ({"images": ["pictures"]}, "image 1 cannot be read"),
        ({"images": ["rows.jsonl"]}, "image 1 cannot be decoded: it is none of JPEG"),
        ({"images": ["data:image/png;base64," + base64.b64encode(RED[:200]).decode()]}, "image 1 cannot be decoded"),
        ({"images": ["data:image/png;base64,%"]}, "image 1 is a data: URI that is not valid"),
        ({"images": [None]}, "image 1 is None"),
        ({"prompt": "<image> is <image>", "images": ["pictures/red.png"]}, ".*so their places are not known"),
    ],
)
def test_a_bad_image_is_an_error_that_names_its_row(tmp_path, row, message):
    data = written(tmp_path, [{"prompt": "what", "images": ["pictures/red.png"]}, {"prompt": "what"} | row])
    with pytest.raises(InputError, match=rf"rows\.jsonl:2: {message}"):
        given(data)


def test_a_url_is_not_fetched():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        row = {"prompt": "what", "images": [f"http://127.0.0.1:{server.getsockname()[1]}/red.png"]}
        with pytest.raises(InputError, match=r":1: image 1 is the URL .* and no URL is fetched"):
            given([row])
        with pytest.raises(BlockingIOError):
            server.accept()


def test_rows_that_would_train_blind_or_not_fit_are_refused():
    with pytest.raises(SchemaError, match="needs the column 'images', and the columns are: prompt, image"):
        given([{"prompt": "what", "image": RED}])
    with pytest.raises(InputError, match=r":1: .* has an image part, and `images` is empty"):
        given([{"prompt": asking({"type": "image"}, "what"), "images": []}])
    with pytest.raises(SettingError, match=r":1: this prompt has 11 tokens.* Its images' tokens count too"):
        given([{"prompt": "what", "images": [RED]}], max_seq_length=10)


def test_a_picture_is_decoded_as_a_viewer_shows_it():
    def again(image, **options):
        image.save(file := io.BytesIO(), "PNG", **options)
        return np.asarray(decoded(file.getvalue())).tolist()

    assert again(Image.new("RGBA", (1, 1), (0, 0, 0, 0))) == [[[255, 255, 255]]]
    assert again(Image.fromarray(np.array([[0x4000]], np.uint16))) == [[[64, 64, 64]]]
    turned = Image.Exif()
    turned[0x0112] = 6  # To be turned clockwise.
    assert again(Image.fromarray(np.array([[1, 2]], np.uint8)), exif=turned) == [[[1, 1, 1]], [[2, 2, 2]]]


@pytest.mark.slow
def test_smolvlm_names_colours_and_takes_steps(tmp_path):
    name, asked = "HuggingFaceTB/SmolVLM-256M-Instruct", []

    text = "<image>What colour is this image? Answer in one word."
    rows = [{"prompt": text, "images": [f"pictures/{colour}.png"], "answer": colour} for colour in ("red", "blue")]
    written(tmp_path, rows)
    data = Pipeline(read(tmp_path / "rows.jsonl"), [InstructionDataFormatter(), Tokenize(name)])
    model = PeftModel(load_model(name, dtype="float32"), LoraConfig(target_modules=r".*text_model.*[qv]_proj"))

    def correct(completion, answer, prompt_ids):
        asked.append(prompt_ids)
        return answer in completion.lower()

    keywords = {"reward": correct, "text_reward": lambda completion_ids: sum(completion_ids) % 7 / 7}
    settings = {"batch_size": 1, "group_size": 8, "learning_rate": 1e-4, "image_splitting": False, "shuffle": False}
    history = trainer(model, keywords, **settings).train(data).history
    assert asked[0] == plain_inputs(model.processor, {"prompt": text, "images": [RED]})["input_ids"][0].tolist()
    assert all(record["reward/image"] >= 0.5 and record["grad_norm"] > 0 for record in history), history
    assert history[0]["kl"] < 1e-6 and history[1]["kl"] > 0
