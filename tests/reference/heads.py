"""Float64 references of the training-free, mixture and refined heads, for one episode."""

import numpy as np
from scipy.special import log_softmax, softmax

from tests.reference.formulas import compute_class_means


def l2_normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def compute_squared_distances(vectors, centers):
    return np.square(vectors[:, None] - centers).sum(-1)


def compute_centered_prototype_logits(support, labels, query):
    support, query = l2_normalize(support), l2_normalize(query)
    center = compute_class_means(support, labels).mean(0)
    prototypes = compute_class_means(l2_normalize(support - center), labels)
    return 10 * l2_normalize(query - center) @ l2_normalize(prototypes).T


def compute_bd_cspn_logits(support, labels, query):
    support, query = l2_normalize(support), l2_normalize(query)
    shifted_query = query + support.mean(0) - query.mean(0)
    prototypes = l2_normalize(compute_class_means(support, labels))
    pseudo_labels = (shifted_query @ prototypes.T).argmax(1)
    rectified_prototypes = []
    for label, prototype in enumerate(prototypes):
        features = np.vstack([support[labels == label], shifted_query[pseudo_labels == label]])
        weights = np.exp(l2_normalize(features) @ prototype)
        rectified_prototypes.append(np.average(features, 0, weights))
    return 10 * query @ l2_normalize(np.array(rectified_prototypes)).T


def compute_alpha_tim_logits(support, labels, query, steps):
    """Runs `steps` steps of Adam, with gradients by central differences."""
    support, query = l2_normalize(support), l2_normalize(query)
    alpha = np.interp(len(labels) / (max(labels) + 1), [1, 5], [2, 7])

    def compute_entropy(probabilities):
        return (1 - (probabilities**alpha).sum(-1)) / (alpha - 1)

    def compute_loss(weights):
        log_probabilities = log_softmax(-7.5 * compute_squared_distances(support, weights), 1)
        cross_entropy = -log_probabilities[range(len(labels)), labels].mean()
        probabilities = softmax(-7.5 * compute_squared_distances(query, weights), 1)
        marginal_entropy = compute_entropy(probabilities.mean(0))
        return cross_entropy - marginal_entropy + compute_entropy(probabilities).mean()

    weights, momentum, velocity = compute_class_means(support, labels), 0, 0
    offsets = 1e-5 * np.eye(weights.size).reshape(-1, *weights.shape)
    for step in range(1, steps + 1):
        differences = [
            compute_loss(weights + offset) - compute_loss(weights - offset) for offset in offsets
        ]
        gradient = np.reshape(differences, weights.shape) / 2e-5
        momentum = 0.9 * momentum + 0.1 * gradient
        velocity = 0.999 * velocity + 0.001 * gradient**2
        update = momentum / (1 - 0.9**step) / (np.sqrt(velocity / (1 - 0.999**step)) + 1e-8)
        weights -= 1e-4 * update
    return -7.5 * compute_squared_distances(query, weights)


def compute_pt_map_plan(support, labels, query):
    """Returns the transport plan `[queries, classes]`, with Sinkhorn's iteration converged."""
    support, query = l2_normalize(np.sqrt(support + 1e-6)), l2_normalize(np.sqrt(query + 1e-6))
    support, query = l2_normalize(support - support.mean(0)), l2_normalize(query - query.mean(0))
    centers, one_hot = compute_class_means(support, labels), np.eye(max(labels) + 1)[labels]
    for _ in range(21):
        plan = np.exp(-10 * compute_squared_distances(query, centers))
        for _ in range(500):
            plan *= len(query) / len(centers) / plan.sum(0)
            plan /= plan.sum(1, keepdims=True)
        weights = np.vstack([one_hot, plan])
        centers += 0.2 * ((weights / weights.sum(0)).T @ np.vstack([support, query]) - centers)
    return plan


def compute_mixture_logits(
    support, labels, pool, concentration, support_weight, prior_weight, num_iterations
):
    pool = l2_normalize(pool)
    support_sums = support_weight * np.eye(max(labels) + 1)[labels].T @ l2_normalize(support)
    logits = concentration * pool @ l2_normalize(support_sums).T
    for _ in range(num_iterations):
        assignments = softmax(logits, 1)
        for index, features in enumerate(pool):
            is_other = np.arange(len(pool)) != index
            centers = support_sums + assignments[is_other].T @ pool[is_other]
            logits[index] = concentration * l2_normalize(centers) @ features
        logits += prior_weight * len(support_sums) / len(labels) * np.log(1 + assignments.sum(0))
    return logits


def compute_refined_logits(support, labels, query, unlabeled):
    """Computes the refined head with a dense graph, and whitens by eigendecomposition."""
    support, unlabeled = l2_normalize(np.float64(support)), l2_normalize(np.float64(unlabeled))
    seeds, width = np.eye(labels.max() + 1)[labels], support.shape[1]
    means = compute_class_means(support, labels)
    center = 0.8 * means.mean(0)
    nodes = np.vstack([support, unlabeled]) - center
    max_neighbors = len(nodes) // len(means) - 1

    def rank_neighbors(vectors):
        return np.argsort(-vectors @ vectors.T, axis=1)[:, 1:]

    noise_degree = min(max_neighbors // 2, 3)
    residuals = support - means[labels]
    scatter = residuals.T @ residuals
    for neighbors in rank_neighbors(l2_normalize(nodes)).T[:noise_degree]:
        differences = nodes - nodes[neighbors]
        scatter += differences.T @ differences / (2 * noise_degree)
    sample_count = len(support) - len(means) + len(nodes)
    weight = 0.9 * sample_count / (sample_count + 800)
    covariance = weight * scatter / np.diag(scatter).mean() + (1 - weight) * np.eye(width)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    whitening = eigenvectors / np.sqrt(eigenvalues)
    nodes = l2_normalize(nodes @ whitening)

    degree = min(20, len(nodes) // 3, max_neighbors)
    graph = np.zeros((len(nodes), len(nodes)))
    rank_weights = 1 - np.arange(degree) / degree
    np.put_along_axis(graph, rank_neighbors(nodes)[:, :degree], rank_weights, axis=1)
    graph *= graph.T.copy()
    graph *= 0.9 / np.maximum(graph.sum(1, keepdims=True), 0.15 * degree)
    scores = np.vstack([seeds, np.zeros((len(unlabeled), len(means)))])
    for _ in range(10):
        scores[len(support) :] = (graph @ scores)[len(support) :]
    node_weights = scores**3 / np.maximum(scores.sum(1, keepdims=True), 1e-9) ** 2
    prototypes = l2_normalize(node_weights.T @ nodes)
    return 20 * l2_normalize((l2_normalize(query) - center) @ whitening) @ prototypes.T
