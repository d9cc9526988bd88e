"""Tries every causal architecture that transformers can build small, and three other kinds.

Each is quantised as it loads, saved and loaded again, and loaded from `nibble quantize`'s output.
All three must match transformers. Run it by `make test-architectures`, or give it model types.
"""

import collections
import gc
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import small
import torch
import transformers
from program import run
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import nibble

SECONDS = 300
OTHERS = {
    "vision-language:llava": transformers.AutoModelForImageTextToText,
    "encoder:modernbert": transformers.AutoModel,
    "encoder-decoder:t5": transformers.AutoModelForSeq2SeqLM,
}


def check(name, folder):
    """An outcome and its details."""
    torch.manual_seed(0)
    kind, factory = name.rpartition(":")[2], OTHERS.get(name, small.Causal)
    try:
        model = small.build(kind, factory)
        inputs = small.image_inputs(model.config) if name.startswith("vision") else {}
        references = small.saved(model, folder / "plain")
        small.assert_close(references[1], *references, **inputs)
    except Exception as error:
        return "not built", repr(error)
    try:
        run("quantize", folder / "plain", folder / "program", "--format", "mxfp4")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            packed = nibble.from_pretrained(folder / "plain", weights="mxfp4")
            published = nibble.from_pretrained(folder / "program")
        small.assert_close(packed, *references, **inputs)
        assert packed.num_parameters() == references[0].num_parameters(), "num_parameters differs"
        packed.save_pretrained(folder / "saved")
        again = nibble.from_pretrained(folder / "saved")
        assert small.packed_modules(again).keys() == small.packed_modules(packed).keys(), "not kept"
        outputs = (small.output_of(loaded, **inputs) for loaded in (packed, again))
        assert torch.equal(*outputs), "the saved model differs"
        small.assert_close(published, *references, **inputs)
    except nibble.Error as error:
        return "crashed" if error.__cause__ else "refused", str(error)
    except AssertionError as error:
        return "wrong", f"line {traceback.extract_tb(error.__traceback__)[0].lineno}: {error}"
    said = sorted({str(w.message) for w in caught if "nibble" in w.filename})
    return "matches", "; ".join([f"{len(small.packed_modules(packed))} packed modules", *said])


def report(name, pipe):
    warnings.simplefilter("ignore")
    try:
        with tempfile.TemporaryDirectory() as folder:
            pipe.send(check(name, Path(folder)))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        pipe.send(("crashed", f"{error!r} at {Path(place.filename).name}:{place.lineno}"))


def in_a_process(name):
    """Forked, so that the libraries are imported once, and nothing outlives an architecture."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=report, args=(name, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else ("crashed", f"it took over {SECONDS} s")
    except EOFError:
        return "crashed", "the process died"
    finally:
        process.kill()
        process.join()


def main(names):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        check("llama", Path(folder))  # which imports all that the others share
    gc.freeze()  # or each process would copy every page to collect its garbage
    counts = collections.Counter()
    for name in names or [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *OTHERS]:
        outcome, details = in_a_process(name)
        counts[outcome] += 1
        print(f"{name:28} {outcome:9} {' '.join(details.split())[:400]}", flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
