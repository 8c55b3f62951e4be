"""Zero-shot classification with clip-benchmark, as its command line does it. `precompute.py` runs and times this.

python benchmarks/peer_zero_shot.py IMAGES OUTPUT.npz (autocast | fp32) TEMPLATE[|TEMPLATE...] BACKBONE...
"""

import sys

import numpy as np
import torch
from clip_benchmark.metrics.zeroshot_classification import run_classification, zero_shot_classifier
from clip_benchmark.models.open_clip import load_open_clip
from torchvision.datasets import ImageFolder


def record_outputs(model, method):
    outputs, encode = [], getattr(model, method)

    def recording(inputs):
        features = encode(inputs)
        outputs.append(features.float().cpu().numpy().copy())
        return features

    setattr(model, method, recording)
    return outputs


def main(images, output, precision, template, *backbones):
    device, amp, results = "cuda" if torch.cuda.is_available() else "cpu", precision == "autocast", {}
    for name in backbones:
        model, transform, tokenizer = load_open_clip(f"{name}-quickgelu", "openai", device=device)
        model.eval()
        image_features, text_features = record_outputs(model, "encode_image"), record_outputs(model, "encode_text")
        dataset = ImageFolder(images, transform)
        loader = torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=4)
        templates = template.replace("{}", "{c}").split("|")
        classifier = zero_shot_classifier(model, tokenizer, dataset.classes, templates, device, amp=amp)
        logits, _ = run_classification(model, classifier, loader, device, amp=amp)
        results[f"{name} images"], results[f"{name} texts"] = map(np.concatenate, (image_features, text_features))
        results[f"{name} guesses"] = logits.argmax(1).numpy()
    np.savez(output, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
