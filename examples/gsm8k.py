"""Evaluates a checkpoint on a file in GSM8K's format, by greedy decoding.

    python examples/gsm8k.py openai/gpt-oss-20b test.jsonl --acts mxfp8
    torchrun --standalone --nproc-per-node 2 examples/gsm8k.py openai/gpt-oss-20b test.jsonl
    python examples/gsm8k.py openai/gpt-oss-20b test.jsonl --vllm --tensor-parallel-size 2

Each line of the file is a JSON object with a "question", and an "answer" that ends "#### NUMBER".
"""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers

import nibble

INSTRUCTION = 'Work it out, and end with "#### " and the number alone.'
NUMBER = r"(?<![\d)])-?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"

# From prompts and their tokeniser to the tokens of each reply.
Generate = Callable[[list[list[int]], Any], Iterator[list[int]]]


class Problem(NamedTuple):
    question: str
    answer: Decimal


def final_number(text: str) -> Decimal | None:
    """The first after the last "####", or else the last of all."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    marked = re.findall(NUMBER, text.rpartition("####")[2]) if "####" in text else []
    numbers = marked[:1] or re.findall(NUMBER, text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def read_problems(path: Path) -> list[Problem]:
    data, problems = path.read_bytes(), []
    for line_number, line in enumerate(data.decode(json.detect_encoding(data)).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            question, answer = record["question"], str(record["answer"])
        except (ValueError, KeyError, TypeError):
            wanted = 'one JSON object with a "question" and an "answer"'
            raise ValueError(f"{path}, line {line_number}: expected {wanted}") from None
        ending = answer.rpartition("####")[2].strip()
        number = final_number(ending) if re.fullmatch(NUMBER, ending) else None
        if number is None or not isinstance(question, str):
            wanted = 'a question, and an answer that ends "#### NUMBER"'
            raise ValueError(f"{path}, line {line_number}: expected {wanted}, not {ending[-40:]!r}")
        problems.append(Problem(question, number))
    if not problems:
        raise ValueError(f"{path} has no problems")
    return problems


def replies(generate: Generate, problems: list[Problem], model: str) -> Iterator[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    is_chat = bool(tokenizer.chat_template)

    def prompt(problem: Problem) -> Any:
        text = f"{problem.question}\n{INSTRUCTION}"
        if not is_chat:
            return f"Question: {text}\nAnswer:"
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    prompts = tokenizer(list(map(prompt, problems)), add_special_tokens=not is_chat).input_ids
    for tokens in generate(prompts, tokenizer):
        text = str(tokenizer.decode(tokens, skip_special_tokens=True))
        yield text if is_chat else text.partition("\nQuestion:")[0]


def with_transformers(arguments: argparse.Namespace, has_ranks: bool) -> Generate:
    model = nibble.from_pretrained(
        arguments.model,
        join_ranks(arguments.device) if has_ranks else arguments.device,
        weights=arguments.weights,
        acts=arguments.acts,
        parallel=arguments.parallel if has_ranks else None,
    )

    def generate(prompts: list[list[int]], tokenizer: Any) -> Iterator[list[int]]:
        for start in range(0, len(prompts), arguments.batch):
            batch = {"input_ids": prompts[start : start + arguments.batch]}
            inputs = tokenizer.pad(batch, return_tensors="pt")
            tokens = model.generate(
                **inputs.to(model.device),
                do_sample=False,
                max_new_tokens=arguments.max_new_tokens,
                pad_token_id=tokenizer.pad_token_id,
            )
            yield from tokens[:, inputs.input_ids.shape[1] :].tolist()

    return generate


def with_vllm(arguments: argparse.Namespace) -> Generate:
    """vLLM starts its own ranks, and makes its own batches."""
    import vllm

    options = {
        "quantization": "nibble",
        "additional_config": {"nibble": {"weights": arguments.weights, "acts": arguments.acts}},
        "tensor_parallel_size": arguments.tensor_parallel_size or 1,
        "enable_expert_parallel": arguments.parallel == "expert",
    }
    engine = vllm.LLM(arguments.model, **options | arguments.vllm_options)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=arguments.max_new_tokens)

    def generate(prompts: list[list[int]], _: Any) -> Iterator[list[int]]:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        for result in engine.generate(requests, greedy, use_tqdm=sys.stderr.isatty()):
            yield list(result.outputs[0].token_ids)

    return generate


def join_ranks(device: str) -> str:
    """Under torchrun. Returns this rank's device. NCCL cannot share a GPU between ranks."""
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus:
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def evaluate(arguments: argparse.Namespace) -> None:
    problems = read_problems(arguments.problems)[: arguments.limit]
    has_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if arguments.vllm and has_ranks:
        raise ValueError("--vllm does not go with torchrun; give --tensor-parallel-size")
    if not arguments.vllm and (arguments.tensor_parallel_size or arguments.vllm_options):
        raise ValueError("--tensor-parallel-size and --vllm-options need --vllm")
    generate = with_vllm(arguments) if arguments.vllm else with_transformers(arguments, has_ranks)
    reports = not has_ranks or dist.get_rank() == 0
    correct = 0
    with contextlib.ExitStack() as stack:
        log = (
            stack.enter_context(arguments.output.open("x"))
            if reports and arguments.output
            else None
        )
        texts = replies(generate, problems, arguments.model)
        for done, (problem, text) in enumerate(zip(problems, texts, strict=True), 1):
            is_right = final_number(text) == problem.answer
            correct += is_right
            if log:
                record = {"question": problem.question, "reply": text, "correct": is_right}
                print(json.dumps(record), file=log, flush=True)
            if reports and sys.stderr.isatty():
                print(f"{correct} right in {done} of {len(problems)}", end="\r", file=sys.stderr)
    if reports:
        print(f"accuracy {correct / len(problems):.4f} ({correct} of {len(problems)} problems)")
    if has_ranks:
        dist.destroy_process_group()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a model folder, or a name on the Hugging Face hub")
    parser.add_argument("problems", type=Path, help="a JSON Lines file")
    parser.add_argument("--weights", help="quantise what is not quantised yet to this format")
    parser.add_argument("--acts", help="the activation format, such as mxfp8")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--parallel", choices=["tensor", "expert"], default="tensor")
    parser.add_argument("--limit", type=positive, help="take only the first problems")
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--max-new-tokens", type=positive, default=1024)
    parser.add_argument("--output", type=Path, help="a new file for every reply, as JSON Lines")
    parser.add_argument("--vllm", action="store_true", help="run in vLLM, not in transformers")
    parser.add_argument("--tensor-parallel-size", type=positive, help="vLLM's ranks")
    parser.add_argument(
        "--vllm-options", type=json.loads, default={}, help="more for LLM(), as JSON"
    )
    try:
        evaluate(parser.parse_args(words))
    except (nibble.Error, OSError, ValueError) as error:
        sys.exit(f"gsm8k: {error}")


if __name__ == "__main__":
    main()
