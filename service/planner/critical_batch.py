"""Says where more replicas stop paying, from a run's gradient noise scale (McCandlish et al., 2018).

To reach a given loss with batches of B tokens takes steps in proportion to 1 + noise scale / B.
"""


def steps_to_same_loss(noise_tokens: float, batch_tokens: float, growth: float) -> float:
    """With a batch `growth` times as large, as a share of the present steps."""
    return (1 + noise_tokens / (growth * batch_tokens)) / (1 + noise_tokens / batch_tokens)


def on_critical_batch(noise_tokens: float, rows: int, seq_len: int, replicas: int) -> list[str]:
    batch_tokens = rows * seq_len
    doubled, ratio = steps_to_same_loss(noise_tokens, batch_tokens, 2), noise_tokens / batch_tokens
    critical_rows, most = max(1, round(noise_tokens / seq_len)), max(1, round(replicas * ratio))
    verdict = (
        f"At the first layout's rows a replica, replicas stop paying at about {most:,}. It has {replicas:,}."
        if ratio > 1
        else "The batch is past that, so replicas that need a larger one do not pay."
    )
    return [
        f"The gradient noise scale puts the critical batch size at about {noise_tokens:,.0f} tokens, or "
        f"{critical_rows:,} rows, against a batch of {rows:,}. {verdict}",
        f"Twice the batch on twice the devices would reach the same loss in {doubled:.0%} of the steps, for "
        f"{2 * doubled:.0%} of the tokens, with a learning rate tuned to it. The noise scale grows as the loss falls.",
    ]
