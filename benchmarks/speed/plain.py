"""The baseline, "plain PyTorch": the reference model from torch.nn layers, in float32."""

from collections import OrderedDict

import torch
from torch import Tensor, nn


class PlainTransformer(nn.Module):
    """The paper's classifier, built from torch.nn layers."""

    def __init__(
        self,
        token_count: int,
        output_count: int = 1,
        layers: int = 3,
        width: int = 64,
        heads: int = 4,
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(1, width)
        self.positions = nn.Parameter(torch.randn(token_count, width))
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Sequential(
            OrderedDict(
                hidden=nn.Linear(width, 128),
                norm=nn.BatchNorm1d(128),
                relu=nn.ReLU(),
                dropout=nn.Dropout(0.25),
                output=nn.Linear(128, output_count),
            )
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (windows, tokens) to logits (windows, outputs)."""
        return self.head(self.encoder(self.embed(inputs.unsqueeze(-1)) + self.positions).mean(1))


def fit_plain(inputs: Tensor, labels: Tensor, epochs: int, frozen: bool = False) -> nn.Module:
    """Train one classifier, with the data already on its device."""
    model = PlainTransformer(inputs.shape[1]).to(inputs.device)
    if frozen:
        model.requires_grad_(False).head.requires_grad_(True)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    loss = nn.BCEWithLogitsLoss()
    for _ in range(epochs):
        for indices in torch.randperm(len(inputs), device=inputs.device).split(64):
            if len(indices) > 1:
                optimizer.zero_grad()
                loss(model(inputs[indices]).squeeze(1), labels[indices]).backward()
                optimizer.step()
    return model.eval()
