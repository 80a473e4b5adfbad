"""Watch what the DiffusionGemma integration asks of the ops."""

from mlx_commit import expected_embedding


def record_resolutions(monkeypatch):
    """A list that gains the `resolution` of each call of `expected_embedding`."""
    resolutions = []

    def recorded(logits, table, *, resolution, **options):
        resolutions.append(resolution)
        return expected_embedding(logits, table, resolution=resolution, **options)

    monkeypatch.setattr("mlx_commit.integrations.diffusion_gemma.expected_embedding", recorded)
    return resolutions
