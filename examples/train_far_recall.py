"""Trains a small GLM-5 and its indexer from scratch to recall far tokens, and then serves it.

    python examples/train_far_recall.py [--steps 180] [--context 256] [--device cuda]

A few facts, each a token that pairs a key with a value, lie in the first half of a text of noise. At its end each key
is asked for. Attention reads only the 16 tokens that the indexer picks, so the indexer must learn to find the fact.
Nothing tells it where that is: its loss only asks it to foretell what attention makes of the tokens that it picked.
As in the published models, a dense warm-up comes first: here, on texts so short that every token is picked.
"""

import argparse
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from sieveops.integrations.transformers import enable, indexer_loss

KEYS, VALUES, NOISE, PICKS = 4, 8, 16, 16
# The vocabulary: values, questions, facts and noise.
QUESTION, FACT, FIRST_NOISE = VALUES, VALUES + KEYS, VALUES + KEYS + KEYS * VALUES
TOKENS_A_STEP, TEST_BATCH = 512, 32
WARM_UP = 1 / 2  # of the steps


class Texts(NamedTuple):
    tokens: Tensor  # [texts, context], ending in a question and its answer for each key
    places: Tensor  # [texts, KEYS], where each question's fact lies


class Score(NamedTuple):
    answer_loss: float
    indexer_loss: float
    facts_picked: float  # the share of questions whose picks hold their fact


def make_texts(count: int, context: int, device: str) -> Texts:
    keys, values = torch.rand(count, KEYS).argsort(1), torch.randint(VALUES, (count, KEYS))
    places = torch.rand(count, context // 2).argsort(1)[:, :KEYS]
    tokens = (FIRST_NOISE + torch.randint(NOISE, (count, context))).scatter(1, places, FACT + keys * VALUES + values)
    tokens[:, -2 * KEYS :] = torch.stack((QUESTION + keys, values), 2).flatten(1)
    return Texts(tokens.to(device), places.to(device))


def make_model(device: str) -> Any:
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
    heads = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 2, "v_head_dim": 16}
    indexer = {"index_n_heads": 4, "index_head_dim": 16, "index_topk": PICKS}
    rest = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "mlp_layer_types": ["dense"]}
    vocabulary = {"vocab_size": FIRST_NOISE + NOISE, "bos_token_id": None, "eos_token_id": None}
    config = transformers.GlmMoeDsaConfig(initializer_range=0.1, **attention, **heads, **indexer, **rest, **vocabulary)
    return enable(transformers.AutoModelForCausalLM.from_config(config).to(device), indexer_loss=1.0)


def loss_on(model: Any, texts: Texts) -> Tensor:
    """Of the answers alone, plus the indexer's."""
    labels = torch.full_like(texts.tokens, -100)
    labels[:, 1 - 2 * KEYS :: 2] = texts.tokens[:, 1 - 2 * KEYS :: 2]
    return model(texts.tokens, labels=labels).loss


def evaluate(model: Any, texts: Texts) -> Score:
    picks = []
    with model.model.layers[0].self_attn.register_forward_hook(lambda _, __, result: picks.append(result[2])):
        total, of_indexer = loss_on(model, texts).item(), indexer_loss(model).item()
    is_found = (picks[0][:, -2 * KEYS :: 2] == texts.places[..., None]).any(2)
    return Score(total - of_indexer, of_indexer, is_found.float().mean().item())


def train(model: Any, steps: int, test: Texts) -> list[Score]:
    """The scores on `test` along the way."""
    optimizer, scores = torch.optim.AdamW(model.train().parameters(), lr=1e-2), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, max(steps, 1))
    print("step  answer loss  indexer loss  facts picked")
    for step in range(steps + 1):
        if step % max(steps // 6, 1) == 0 or step == steps:
            scores.append(evaluate(model, test))
            print("{:4} {:12.3f} {:13.3f} {:13.0%}".format(step, *scores[-1]), flush=True)
        if step < steps:
            context = PICKS if step < WARM_UP * steps else test.tokens.shape[1]
            loss_on(model, make_texts(max(TOKENS_A_STEP // context, 4), context, model.device)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return scores


def serve(model: Any, texts: Texts) -> float:
    """The share of right answers, from a prefill of the text and then one decoding step for each question."""
    text, ending = texts.tokens.tensor_split([-2 * KEYS], 1)
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model.eval()(text, None, None, cache)  # by position, since the cache argument's name depends on the release
        said = torch.cat([model(token, None, None, cache).logits.argmax(2) for token in ending.split(1, 1)], 1)
    return (said[:, ::2] == ending[:, 1::2]).float().mean().item()


def run(steps: int, context: int, device: str) -> tuple[list[Score], float]:
    torch.manual_seed(0)
    model = make_model(device)
    scores = train(model, steps, make_texts(TEST_BATCH, context, device))
    right = serve(model, make_texts(TEST_BATCH, context, device))
    print(f"Served from a paged cache, it answers {right:.0%} of new questions; guessing gets {1 / VALUES:.0%}.")
    return scores, right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=180)
    parser.add_argument("--context", type=int, default=256, metavar="TOKENS")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.steps < 0 or args.context < 2 * PICKS:
        parser.error(f"--steps must not be negative, and --context must be at least {2 * PICKS}")
    run(args.steps, args.context, args.device)


if __name__ == "__main__":
    main()
