"""A study as the plain embeddings folder that `import` reads."""

from pathlib import Path

from clipviz.analysis.study import Study
from clipviz.data.embeddings_folder import BackboneEmbeddings, EmbeddingsFolder, write_embeddings_folder


def export_embeddings(study: Study, folder: str | Path) -> None:
    backbones = [
        BackboneEmbeddings(
            name,
            record.weights,
            record.logit_scale,
            study.image_features(name),
            study.text_features(name),
            record.images_per_second,
        )
        for name, record in study.records.items()
    ]
    samples = study.samples.drop(columns="key").assign(split=study.samples[study.split])
    content = EmbeddingsFolder(samples, study.class_names, study.templates, backbones)
    write_embeddings_folder(Path(folder).expanduser(), content)
