"""Random draws that give each image the same values on any number of replicas."""

from collections.abc import Callable, Sequence

import tensorflow as tf

type Shape = Sequence[int | tf.Tensor]


def draw_sharded(
    draw: Callable[[Shape], tf.Tensor], shape: Shape, images_per_row: int = 1, image_axis: int = 0
) -> tf.Tensor:
    """Draws values for the global batch, and returns those of this replica's shard.

    Row i of a shard is row i * num_replicas + replica_id of the global batch. Outside a replica
    context the shard is the global batch.

    Args:
        draw: A stateless random function of a shape, with the same seed on every replica.
        shape: The shape of the result. `shape[image_axis]` is the number of images in the shard.
        images_per_row: The size of a row: 1, or the number of images in an episode.
    """
    context = tf.distribute.get_replica_context()
    num_replicas = context.num_replicas_in_sync if context else 1
    if num_replicas == 1:
        return draw(shape)
    image_axes = [shape[image_axis] // images_per_row, num_replicas, images_per_row]
    values = draw([*shape[:image_axis], *image_axes, *shape[image_axis + 1 :]])
    shard = tf.gather(values, context.replica_id_in_sync_group, axis=image_axis + 1)
    return tf.reshape(shard, shape)
