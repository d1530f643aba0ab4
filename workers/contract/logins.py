"""The logins that the accounts of the service and its nodes may have, which a user's job gets only if shared."""

from enum import StrEnum


class Login(StrEnum):
    HUGGINGFACE = "huggingface"
    WANDB = "wandb"
    MLFLOW = "mlflow"
