"""The kernel ridge head in float64, with dense matrices, no landmarks and the dual solution."""

import numpy as np
from scipy.special import softmax


def normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def rank_neighbors(nodes):
    return np.argsort(-normalize(nodes) @ normalize(nodes).T, axis=1)[:, 1:]


def fit_projection(support, one_hot, unlabeled):
    """Returns the function that whitens features. `unlabeled` is empty or has 7 rows per class."""
    support, unlabeled = normalize(support), normalize(unlabeled)
    means = one_hot.T @ support / one_hot.sum(0)[:, None]
    center, residuals = 0.8 * means.mean(0), support - one_hot @ means
    scatter, sample_count = residuals.T @ residuals, len(support) - len(means)
    if len(unlabeled):
        nodes = np.vstack([support, unlabeled]) - center
        for column in rank_neighbors(nodes).T[:3]:
            scatter += (nodes - nodes[column]).T @ (nodes - nodes[column]) / 6
        sample_count += len(nodes)
    weight = 0.9 * sample_count / (sample_count + 800)
    covariance = weight * scatter / np.diag(scatter).mean() + (1 - weight) * np.eye(len(center))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return lambda features: normalize(
        (normalize(features) - center) @ eigenvectors / np.sqrt(eigenvalues)
    )


def regress(nodes, targets, weights, queries):
    dual = np.linalg.solve(np.exp(2 * (nodes @ nodes.T - 1)) + np.diag(0.1 / weights), targets)
    return 10 * np.exp(2 * (queries @ nodes.T - 1)) @ dual


def measure_overlap(nodes, one_hot, degree):
    edges = rank_neighbors(nodes)[len(one_hot) :, :degree]
    in_degrees = np.array([np.sum(edges == index) for index in range(len(one_hot))])
    ratios = in_degrees @ one_hot / one_hot.sum(0) / (edges.size / len(nodes))
    return np.mean(np.minimum(ratios / 0.7, 1))


def spread_labels(nodes, one_hot, degree):
    adjacency = np.zeros((len(nodes), len(nodes)))
    for index, neighbors in enumerate(rank_neighbors(nodes)[:, :degree]):
        for neighbor in neighbors:
            weight = max(nodes[index] @ nodes[neighbor], 0) ** 3
            adjacency[[index, neighbor], [neighbor, index]] += weight
    graph = adjacency / np.sqrt(np.outer(adjacency.sum(1), adjacency.sum(1)))
    series = sum(np.linalg.matrix_power(0.8 * graph, power) for power in range(21))
    return series[len(one_hot) :, : len(one_hot)] @ (one_hot / one_hot.sum(0)) + 1e-9


def balance_classes(probabilities):
    factors = np.ones(probabilities.shape[1])
    for _ in range(21):
        plan = probabilities * factors / (probabilities * factors).sum(1, keepdims=True)
        factors = (len(plan) / len(factors) / (plan.sum(0) / factors)) ** 0.7
    return plan


def compute_logits(support, labels, unlabeled, queries):
    support, unlabeled, queries = map(np.float64, (support, unlabeled, queries))
    one_hot, weights = np.eye(labels.max() + 1)[labels], np.ones(len(labels))
    project = fit_projection(support, one_hot, unlabeled)
    support, unlabeled, queries = map(project, (support, unlabeled, queries))
    if not len(unlabeled):
        return regress(support, one_hot, weights, queries)
    nodes = np.vstack([support, unlabeled])
    degree = min(int(0.4 * (len(nodes) // one_hot.shape[1] - 1)), 10)
    product = spread_labels(nodes, one_hot, degree) ** 2 * softmax(
        regress(support, one_hot, weights, unlabeled), axis=1
    )
    pseudo_labels = balance_classes(product / product.sum(1, keepdims=True))
    overlap = measure_overlap(nodes, one_hot, degree)
    weights = np.hstack([weights, 0.3 * overlap**8 * pseudo_labels.max(1) ** 4])
    return regress(nodes, np.vstack([one_hot, pseudo_labels]), weights, queries)
