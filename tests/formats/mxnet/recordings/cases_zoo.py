"""One network of each family in Gluon's model zoo, with seeded weights, as exported and as fused."""

from mxnet.gluon.model_zoo import vision
from running import array, export, initialized, uniform

NAMES = "alexnet densenet121 inceptionv3 mobilenet0.25 mobilenetv2_0.5 resnet18_v1 resnet18_v2 squeezenet1.0 vgg11_bn"


def cases():
    for name in NAMES.split():
        side = 299 if name == "inceptionv3" else 224
        image = uniform(0, 1, 1, 3, side, side)
        network = initialized(vision.get_model(name), image)
        yield name, export(network, image)
        if "net" in name and name != "alexnet":
            network.optimize_for(array(image), backend="MKLDNN")
            yield f"{name}_fused", export(network, image)
