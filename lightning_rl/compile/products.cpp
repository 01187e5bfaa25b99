// Cuts a matrix product into blocks for two kernels that torch ships. products.py makes every choice.
// Declaring the kernels here spares the build torch's large headers.
namespace at::native::cpublas {
void brgemm(long m, long n, long k, long lda, long ldb, long ldc, bool add, const float*, const float*, float*, bool);
}
namespace fbgemm {
template <class T> void transpose_simd(long m, long n, const T* from, long ld_from, T* to, long ld_to);
}

[[maybe_unused, gnu::noinline]] static AOTITorchError aoti_torch_cpu_product(
    AtenTensorHandle out, AtenTensorHandle left, AtenTensorHandle right, bool turn_left, bool turn_right, long count,
    long M, long N, long K, long height, long width, long threads) {
  float *A, *B, *C;
  aoti_torch_get_data_ptr(left, (void**)&A);
  aoti_torch_get_data_ptr(right, (void**)&B);
  aoti_torch_get_data_ptr(out, (void**)&C);
  const long high = (M + height - 1) / height, wide = (N + width - 1) / width;
  const auto part = [&](long number) {
    alignas(64) float turned_a[64 * 128], turned_b[128 * 64];
    const long i = number / wide / high, m = number / wide % high * height, first = number % wide * width;
    for (long k = 0; k < K; k += 128) {
      const long rows = std::min(height, M - m), depth = std::min(128L, K - k);
      if (turn_left) fbgemm::transpose_simd(depth, rows, A + (i * K + k) * M + m, M, turned_a, depth);
      for (long n = first; n < std::min(first + width, N); n += 64) {
        const long columns = std::min(64L, N - n);
        if (turn_right) fbgemm::transpose_simd(columns, depth, B + (i * N + n) * K + k, K, turned_b, columns);
        at::native::cpublas::brgemm(rows, columns, depth, turn_left ? depth : K, turn_right ? columns : N, N, k > 0,
                                    turn_left ? turned_a : A + (i * M + m) * K + k,
                                    turn_right ? turned_b : B + (i * K + k) * N + n, C + (i * M + m) * N + n, false);
      }
    }
  };
  if (threads == 1) {
    for (long number = 0; number < count * high * wide; number++) part(number);
  } else {
#pragma omp parallel for num_threads(threads)
    for (long number = 0; number < count * high * wide; number++) part(number);
  }
  return AOTI_TORCH_SUCCESS;
}
