// Asks Thrust for more memory than any GPU has, and does not catch its exception.
#include <thrust/device_vector.h>

int main() {
  thrust::device_vector<float> small(1 << 20, 1.0f);
  thrust::device_vector<char> large(size_t(1) << 40);
}
