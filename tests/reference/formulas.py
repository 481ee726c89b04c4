"""Float64 NumPy references of the papers' formulas. They share no code with the package."""

import numpy as np


def to_float64(variable):
    return np.asarray(variable, np.float64)


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_cross_entropies(logits, labels):
    return -np.log(softmax(logits)[np.arange(len(labels)), labels])


def apply_dense(layer, inputs):
    return inputs @ to_float64(layer.kernel) + to_float64(layer.bias)


def compute_propagator(features, alpha):
    """Returns (I - alpha N)^-1 `[n, n]` for the Gaussian graph of `features` `[n, width]`."""
    distances = ((features[:, None] - features[None]) ** 2).sum(-1)
    off_diagonal = ~np.eye(len(features), dtype=bool)
    affinity = np.exp(-distances / distances[off_diagonal].std(ddof=1)) * off_diagonal
    degrees = 1e-4 + affinity.sum(1)
    normalized = affinity / np.sqrt(np.outer(degrees, degrees))
    return np.linalg.inv(np.eye(len(features)) - alpha * normalized)


def propagate_embeddings(features, alpha=0.5):
    return compute_propagator(features, alpha) @ features


def compute_label_scores(features, seeds):
    """Returns F `[n, classes]`, where the first rows of `features` have the labels `seeds`."""
    propagator = compute_propagator(propagate_embeddings(features), 0.2)
    return (propagator / propagator.sum(1, keepdims=True))[:, : len(seeds)] @ seeds


def compute_transductive_logits(support, labels, query, smooth=lambda features: features):
    features = smooth(np.vstack([support, query]))
    scores = compute_label_scores(features, np.eye(max(labels) + 1)[labels])
    return np.log(scores[len(support) :] + 1e-6)


def compute_semi_supervised_logits(support, labels, query, unlabeled):
    features = np.vstack([support, unlabeled, query])
    one_hot = np.eye(max(labels) + 1)
    scores = compute_label_scores(features, one_hot[labels] / one_hot[labels].sum(0))
    pseudo_labels = scores[len(support) : -len(query)].argmax(1)
    seeds = one_hot[[*labels, *pseudo_labels]]
    return np.log(compute_label_scores(features, seeds / seeds.sum(0))[-len(query) :] + 1e-6)


def compute_class_means(features, labels):
    return np.stack([features[labels == label].mean(0) for label in range(max(labels) + 1)])


def compute_prototype_logits(support, labels, query):
    distances = ((query[:, None] - compute_class_means(support, labels)) ** 2).sum(-1)
    return -distances / np.sqrt(query.shape[1])


def apply_encoder_layer(layer, features):
    """Computes a `TransformerEncoderLayer` on one episode's `features` `[n, width]`."""

    def apply_layer_norm(norm, inputs):
        centered = inputs - inputs.mean(1, keepdims=True)
        scaled = centered / np.sqrt(inputs.var(1, keepdims=True) + 1e-5)
        return scaled * to_float64(norm.gamma) + to_float64(norm.beta)

    attention = layer.attention
    attended = to_float64(attention.output_dense.bias)
    for head in range(8):
        query, key, value = (
            features @ to_float64(dense.kernel)[:, head] + to_float64(dense.bias)[head]
            for dense in (attention.query_dense, attention.key_dense, attention.value_dense)
        )
        weights = softmax(query @ key.T / np.sqrt(features.shape[1] / 8))
        attended = attended + weights @ value @ to_float64(attention.output_dense.kernel)[head]
    features = apply_layer_norm(layer.norms[0], features + attended)
    residual = apply_dense(layer.projection, np.maximum(apply_dense(layer.hidden, features), 0))
    return apply_layer_norm(layer.norms[1], features + residual)


def extract_windows(inputs, size, stride, padding, fill=0.0):
    """Returns the sliding windows `[n, rows, columns, channels, size, size]`."""
    margins = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    padded = np.pad(inputs, margins, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    return windows[:, ::stride, ::stride]


def convolve(inputs, kernel):
    size = kernel.shape[0]
    windows = extract_windows(inputs, size, 1, size // 2)
    return np.tensordot(windows, to_float64(kernel), ([4, 5, 3], [0, 1, 2]))


def apply_batch_norm(layer, inputs, batch_statistics):
    mean, variance = to_float64(layer.mean), to_float64(layer.variance)
    if batch_statistics:
        mean, variance = inputs.mean((0, 1, 2)), inputs.var((0, 1, 2))
    normalized = (inputs - mean) / np.sqrt(variance + 1e-5)
    return normalized * to_float64(layer.scale) + to_float64(layer.shift)


def apply_conv4(backbone, images, batch_statistics):
    """Returns the pooled embeddings `[n, 64]`."""
    outputs = 2 * to_float64(images) / 255 - 1
    for block in backbone.blocks:
        outputs = apply_batch_norm(block.norm, convolve(outputs, block.kernel), batch_statistics)
        outputs = extract_windows(np.maximum(outputs, 0), 2, 2, 0).max((4, 5))
    return outputs.mean((1, 2))


def apply_resnet12(backbone, images, batch_statistics):
    """Returns the pooled embeddings `[n, width]`."""
    outputs = 2 * to_float64(images) / 255 - 1
    for block in backbone.blocks:
        branch = outputs
        for index, layer in enumerate(block.convolutions):
            branch = apply_batch_norm(layer.norm, convolve(branch, layer.kernel), batch_statistics)
            branch = np.maximum(branch, 0) if index < 2 else branch
        shortcut = convolve(outputs, block.shortcut_kernel) + to_float64(block.shortcut_bias)
        outputs = extract_windows(np.maximum(branch + shortcut, 0), 3, 2, 1, -np.inf).max((4, 5))
    pooled = outputs.mean((1, 2), keepdims=True)
    return np.maximum(apply_batch_norm(backbone.output_norm, pooled, batch_statistics), 0)[:, 0, 0]


def compute_directional_derivative(function, point, direction, step=1e-6):
    """Returns the central difference of `function` at `point` along `direction`."""
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)
