"""Where a model's weights really are."""


def device_count(model):
    """On how many devices every weight of `model` lives."""

    def devices(value):
        if hasattr(value, "sharding"):  # JAX
            return value.sharding.device_set
        return {part.device for part in getattr(value, "values", [value])}

    return min(len(devices(weight.value)) for weight in model.weights)
