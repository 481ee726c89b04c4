"""Meta-training: methods that train on few-shot episodes."""

from plml_tf.meta.gp_maml import GPANIL, GPBOIL, GPMAML
from plml_tf.meta.maml import ANIL, BOIL, MAML
from plml_tf.meta.mpl import MPL
from plml_tf.meta.plml import EP, PLMLEP, PLMLProto, Proto
from plml_tf.meta.protonet import ProtoNet
from plml_tf.meta.readout import Readout
from plml_tf.meta.spn import SPN
from plml_tf.meta.tpn import TPN
from plml_tf.training.method import Method

# The values of `meta.method`. A config file may add its own.
METHODS: dict[str, type[Method]] = {
    "proto": Proto,
    "ep": EP,
    "plml_proto": PLMLProto,
    "plml_ep": PLMLEP,
    "protonet": ProtoNet,
    "spn": SPN,
    "mpl": MPL,
    "tpn": TPN,
    "maml": MAML,
    "anil": ANIL,
    "boil": BOIL,
    "gp_maml": GPMAML,
    "gp_anil": GPANIL,
    "gp_boil": GPBOIL,
    "readout": Readout,
}
