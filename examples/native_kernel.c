/* LeakyRelu as a native graphweld kernel, in version 1 of the ABI. */
#include <stdint.h>

typedef struct {
    void *data;           /* dense, row-major, aligned to the element type */
    const int64_t *shape;
    int32_t rank;
    int32_t type;         /* ONNX's TensorProto.DataType: 1 is float32 */
} graphweld_tensor;

int32_t leaky_relu(const graphweld_tensor *inputs, int32_t input_count,
                   const graphweld_tensor *outputs, int32_t output_count, const void *context) {
    if (input_count != 1 || output_count != 1 || inputs[0].type != 1) return 1;
    int64_t size = 1;
    for (int32_t axis = 0; axis < inputs[0].rank; axis++) size *= inputs[0].shape[axis];
    const float *x = inputs[0].data, slope = *(const float *)context;
    float *y = outputs[0].data;
    for (int64_t i = 0; i < size; i++) y[i] = x[i] < 0 ? slope * x[i] : x[i];
    return 0;
}
