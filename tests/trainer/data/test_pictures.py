"""Rows with images: their forms, their pixels, their tokens, and what is refused."""

import http.server
import io
import json
import logging
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from configs.errors import LockstepError
from tests.support.inputs import inputs_with
from tests.support.sessions import config_with
from tests.support.vision import ID, MAIN, data_url, encoded, noise, own_processor, own_prompt
from trainer.data.holdout import Overlap
from trainer.preflight.images import with_sound_pictures
from workers.media.picture import Picture

PNG = encoded(noise(1))
ROW = {"data_source": "math", "reward_model": {"ground_truth": "1"}}


def asking(content, **columns):
    return {"prompt": [{"role": "user", "content": content}], **ROW, **columns}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
def inputs(tiny_vlm, save):
    def read(*rows, model="qwen3_vl", **settings):
        path = tiny_vlm(model) if isinstance(model, str) else model
        given = {"model.path": path, "data.train_files": save("rows.jsonl", rows), "data.train_batch_size": 1}
        return inputs_with(config_with(given | {"algorithm.adv_estimator": "grpo"} | settings))

    return read


def test_every_form_of_an_image_gives_the_same_row(save, typed):
    Path("set/pictures").mkdir(parents=True)
    Path("set/pictures/a b.png").write_bytes(PNG)
    url = data_url(PNG)
    marked = "see <image> now"
    save(
        "set/rows.jsonl",
        [
            asking(marked, images=["pictures/a b.png"]),
            asking(marked, Images="pictures/a b.png"),
            asking(marked, images=[url]),
            asking(marked, images=[{"bytes": None, "path": "pictures/a b.png"}]),
            asking(marked, images=[{"image": Path("set/pictures/a b.png").absolute().as_uri()}]),
            asking([text("see "), {"type": "image"}, text(" now")], images=[url]),
            asking([text("see "), {"type": "image_url", "image_url": {"url": url}}, text(" now")]),
            asking([text("see "), {"type": "image", "image": "pictures/a b.png"}, text(" now")]),
        ],
    )
    tables = {
        "bytes": asking(marked, images=[PNG]),
        "hub": asking(marked, images=[{"bytes": PNG, "path": "gone.png"}]),
        "parts": asking([text("see "), {"type": "image", "image": PNG}, text(" now")]),
    }
    for name, row in tables.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), f"set/{name}.parquet")
    header = "prompt;images;data_source;reward_model.ground_truth\n"
    Path("set/rows.csv").write_text(f"{header}{marked};pictures/a b.png;math;1\n{marked};['pictures/a b.png'];math;1\n")
    rows = typed("data.train_files=[set/rows.jsonl,set/*.parquet,set/rows.csv]")
    expected = [text("see "), {"type": "image", "image": Picture.of(PNG, 10**6)}, text(" now")]
    assert [row.messages[0]["content"] for row in rows] == [expected] * 13
    assert len({row.key for row in rows}) == 1 and rows[-1].images[0].tobytes() == noise(1).tobytes()


def test_a_template_another_column_a_system_prompt_and_a_suffix(save, typed):
    name = save("rows.jsonl", [{"q": "why", "photo": data_url(PNG), **ROW}])
    keys = [
        "data.prompt_template='<image>{q}'",
        "data.image_key=photo",
        "data.system_prompt=be",
        "data.prompt_suffix=so",
    ]
    [row] = typed(f"data.train_files={name}", *keys)
    assert row.messages[1]["content"] == [{"type": "image", "image": row.columns["photo"]}, text("whyso")]


def rotated(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(HALVES.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=100)


def with_white_made_clear(mode):
    array = np.array(HALVES.convert("RGBA"))
    array[:, 16:] = 0  # Black, but transparent.
    image = Image.fromarray(array)
    return image.quantize(4) if mode == "P" else image.convert(mode)


HALVES = Image.new("RGB", (32, 16), "white")
HALVES.paste((100, 100, 100), (0, 0, 16, 16))
SAVED = {
    "webp": lambda: encoded(HALVES, "WEBP", lossless=True),
    "grey": lambda: encoded(HALVES.convert("L"), "JPEG", quality=100),
    "16 bits": lambda: encoded(Image.fromarray(np.array(HALVES.convert("L")).astype(np.uint16) * 257)),
    "cmyk": lambda: encoded(HALVES.convert("CMYK"), "JPEG", quality=100),
    "palette": lambda: encoded(HALVES.quantize(4)),
    "alpha": lambda: encoded(with_white_made_clear("RGBA")),
    "grey with alpha": lambda: encoded(with_white_made_clear("LA")),
    "palette with a clear entry": lambda: encoded(with_white_made_clear("P")),
    "rotated jpeg": lambda: rotated("JPEG"),
    "rotated png": lambda: rotated("PNG"),
    "a camera's two frames": lambda: encoded(HALVES, "MPO", save_all=True, append_images=[noise(1)], quality=100),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_picture_as_people_save_it_has_the_right_pixels_here_and_for_a_server(kind, save, typed):
    [row] = typed("data.train_files=" + save("rows.jsonl", [asking("<image>", images=[data_url(SAVED[kind]())])]))
    [sent] = typed("data.train_files=" + save("sent.jsonl", [asking("<image>", images=[row.pictures[0].data_url()])]))
    as_a_server_reads_it = Image.open(io.BytesIO(sent.pictures[0].content()))
    assert row.pictures[0].size == HALVES.size and not as_a_server_reads_it.getexif()
    assert np.array_equal(as_a_server_reads_it, row.images[0])
    assert np.abs(np.array(row.images[0], int) - np.array(HALVES)).max() <= 2


def test_rows_hold_no_pixels_and_a_process_holds_a_picture_once(typed):
    rows = [asking("<image>", images=[encoded(noise(seed, (128, 128)))]) for seed in range(100)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    tracemalloc.start()
    read = typed("data.train_files=rows.parquet")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 0.2 * sum(len(row["images"][0]) for row in rows)
    assert [row.pictures[0].content() for row in read] == [row["images"][0] for row in rows]
    assert pickle.loads(pickle.dumps(read[7])).pictures[0] is read[7].pictures[0]


def test_a_file_that_changes_during_the_run_is_noticed(save, typed):
    Path("a.png").write_bytes(PNG)
    [row] = typed("data.train_files=" + save("rows.jsonl", [asking("<image>", images=["a.png"])]))
    noise(2).save("a.png")
    with pytest.raises(LockstepError, match=r"a\.png has changed"):
        row.pictures[0].open()


def test_the_same_words_with_other_pictures_are_other_prompts(save, typed):
    rows = [asking("<image>what", images=[data_url(encoded(noise(seed)))]) for seed in range(10)]
    keys = ["data.train_files=" + save("rows.jsonl", rows), "data.val_holdout=3"]
    train, val = typed(*keys), typed(*keys, split="val")
    assert (len(train), len(val)) == (7, 3) and not Overlap.of(train, val) and Overlap.of(train, train[:1])
    assert len({row.key for row in train + val}) == 10


def test_a_url_is_fetched_only_if_the_key_allows_it(save, typed):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(PNG)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        key = "data.train_files=" + save("rows.jsonl", [asking("<image>", images=[url])])
        with pytest.raises(LockstepError, match=r"line 1: image 1 .* no URL is fetched.*data.fetch_image_urls"):
            typed(key)
        assert not asked
        [row] = typed(key, "data.fetch_image_urls=true")
        server.shutdown()
    assert row.pictures[0].content() == PNG and asked == ["/a.png"]


GOOD = asking("<image>", images=[data_url(PNG)])
BAD = {
    "is missing: there is no file": (asking("<image>", images=["gone.png"]), {}),
    "is damaged": (asking("<image>", images=[data_url(PNG[:-400])]), {}),
    "is no PNG, JPEG or WebP": (asking("<image>", images=[data_url(encoded(noise(1), "GIF"))]), {}),
    "without valid base64": (asking("<image>", images=["data:image/png;base64,!"]), {}),
    "looks like base64 on its own": (asking("<image>", images=[data_url(PNG).partition(",")[2]]), {}),
    "must be bytes, a path or a data URL": (asking("<image>", images=[3]), {}),
    "has its own max_pixels": (asking("<image>", images=[{"image": data_url(PNG), "max_pixels": 9}]), {}),
    "has 2 <image> placeholder(s), but the column 'images' has 1": (GOOD | asking("<image><image>"), {}),
    "has 0 <image> placeholder(s), but the column 'images' has 1": (GOOD | asking("words"), {}),
    "has 1 <image> placeholder(s), but the column 'images' has 0": (GOOD | {"images": []}, {}),
    "an <image> placeholder without an image": (asking("<image>"), {}),
    "Set data.image_key=image.": (asking("<image>", image="a.png"), {}),
    "no message may spell it": (asking("<|image_pad|>"), {}),
    "data.max_image_pixels is 400": (
        asking("<image>", images=[data_url(encoded(noise(1, (21, 20))))]),
        {"data.max_image_pixels": 400},
    ),
    "image processor refuses": (asking("<image>", images=[data_url(encoded(noise(1, (900, 2))))]), {}),
    "limit_images is 1": (asking("<image><image>", images=GOOD["images"] * 2), {"rollout.limit_images": 1}),
    "an image is never cut": (
        asking("<image>" * 9, images=GOOD["images"] * 9),
        {"data.max_prompt_length": 50, "data.truncation": "left"},
    ),
    "no video or audio": (GOOD | {"videos": ["a.mp4"]}, {}),
    "'type': 'input_audio'": (asking([{"type": "input_audio"}]), {}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_row_is_named_with_its_cause(cause, inputs):
    row, settings = BAD[cause]
    with pytest.raises(LockstepError) as error:
        inputs(GOOD, row, **settings)
    assert "rows.jsonl, line 2: " in str(error.value) and cause in str(error.value)


def test_the_trial_of_the_rewards_gets_no_damaged_picture(save, typed):
    path = save("rows.jsonl", [BAD["is damaged"][0], GOOD, asking("words")])
    rows = typed(f"data.train_files={path}")
    assert with_sound_pictures(rows) == rows[1:]


def test_models_and_keys_that_cannot_take_images_are_refused(inputs, tiny_model, tiny_vlm):
    with pytest.raises(LockstepError, match="Gemma 3 with images is not supported on sglang"):
        inputs(GOOD, model="gemma3", **{"rollout.name": "sglang"})
    with pytest.raises(LockstepError, match=r"line 2 has an image, but .* is a llama model"):
        inputs(asking("words"), GOOD, model=tiny_model())
    for settings, cause in [
        ({"model.use_images": False}, "use_images is false"),
        ({"data.mm_processor_kwargs.max_pixel": 9}, "max_pixel: .* has no such setting"),
        ({"algorithm.adv_estimator": "gae", "critic.model.path": tiny_vlm("gemma3")}, "does not read images as"),
    ]:
        with pytest.raises(LockstepError, match=cause):
            inputs(GOOD, **settings)


def test_rows_with_images_are_packed_whatever_the_key_says(inputs, caplog):
    config = inputs(GOOD, **{"model.use_remove_padding": False}).config
    assert config.actor_rollout_ref.model.use_remove_padding
    assert "always packed: actor_rollout_ref.model.use_remove_padding" in caplog.text


def test_a_field_of_the_text_model_is_overridden_without_its_section(inputs):
    config = inputs(GOOD, **{"model.override_config.max_position_embeddings": 3000}).model_configs["actor"]
    assert config.text_config.max_position_embeddings == 3000 and config.text_config.hidden_size == 128


def test_a_model_with_a_class_for_text_runs_its_tower_only_for_images(inputs, tiny_model, caplog):
    def uses_images(*rows, **settings):
        return bool(inputs(*rows, **settings).config.actor_rollout_ref.model.use_images)

    words = asking("words")
    assert uses_images(words, GOOD, model="qwen3_5") and uses_images(words, model="idefics3")
    assert uses_images(words, model="gemma3", **{"model.use_images": True})
    assert not uses_images(asking("an svg <image> tag"), model=tiny_model())
    assert not uses_images(asking("an svg <image> tag"), model="gemma3", **{"model.use_images": False})
    with pytest.raises(LockstepError, match=r"line 1: .* no row has an image .*image_key=imagepath.*image_path"):
        uses_images(asking("<image>", image_path="a.png"), model="gemma3", **{"data.image_key": "imagepath"})
    with caplog.at_level(logging.WARNING):
        assert not uses_images(words | {"image": "a.png"}, model="qwen3_5", **{"actor.freeze_vision_tower": True})
    assert "No effect" in caplog.text and "the column 'image', which the model is not shown" in caplog.text


OPTIONS = {
    "qwen3_vl": {"max_pixels": 400, "min_pixels": 64},
    "gemma3": {
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 8,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    },
    "idefics3": {"do_image_splitting": False},
}


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in MAIN), *OPTIONS.items()])
def test_ids_are_the_processors_own_and_servers_get_them_unexpanded(name, options, inputs, tiny_vlm):
    settings = {f"data.mm_processor_kwargs.{key}": value for key, value in options.items()}
    renderer = inputs(GOOD, model=name, **settings).renderer
    tokens, processor = renderer.format.pictures, own_processor(tiny_vlm(name))
    sizes = st.tuples(st.integers(4, 60), st.integers(4, 60))

    @given(st.lists(sizes | st.sampled_from(["a", "\n", "b c\n"]), min_size=1, max_size=4))
    def check(pieces):
        images = [noise(0, piece) for piece in pieces if isinstance(piece, tuple)]
        waiting = iter(images)
        parts = [text(each) if isinstance(each, str) else {"type": "image", "image": next(waiting)} for each in pieces]
        messages = [{"role": "user", "content": parts}]
        ids = renderer.tokenizer.encode(renderer.text(messages), add_special_tokens=False)
        assert ids == own_prompt(processor, messages, images, **options)
        if "do_pan_and_scan" not in options and "\n" * 5 not in renderer.text(messages):
            plain = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert tokens.with_markers(ids, renderer.format.locate(ids, images)) == plain

    check()


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_image_tokens_count_and_only_text_is_cut(side, inputs):
    row = asking("a" * 30 + "<image>" + "b" * 30 + "<image>" + "c" * 30, images=GOOD["images"] * 2)
    whole = inputs(row)
    ids = whole.renderer.ids(whole.train_rows[0])
    dropping = {"data.max_prompt_length": len(ids) - 1, "data.filter_overlong_prompts": True}
    assert len(inputs(row, GOOD, **dropping).train_rows) == 1
    cutting = inputs(row, **{"data.max_prompt_length": 40, "data.truncation": side})
    cut = cutting.renderer.ids(cutting.train_rows[0])
    framed = [ID["<|vision_start|>"], *[ID["<|image_pad|>"]] * 6, ID["<|vision_end|>"]]
    assert len(cut) == 40 and json.dumps(cut).count(json.dumps(framed)[1:-1]) == 2
    assert (cut[:5] == ids[:5], cut[-5:] == ids[-5:]) == (side != "left", side != "right")
