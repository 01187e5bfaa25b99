// Matrix products, cut into blocks for two kernels that torch ships. products.py says when they are used.
// Declaring the kernels here spares the build torch's large headers.
namespace at {
int get_num_threads();
}
namespace at::native::cpublas {
void brgemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const float* a,
            const float* b, float* c, bool packed);
}
namespace fbgemm {
template <class T> void transpose_simd(int64_t m, int64_t n, const T* from, int64_t ld_from, T* to, int64_t ld_to);
}

namespace {

constexpr int64_t WIDTH = 64, DEPTH = 128;  // A block of this size stays in the fastest cache.
constexpr int64_t MOST_ROWS = 1024, LONGEST_STEP = 1 << 18;  // oneDNN's offsets have 32 bits.
constexpr int64_t NARROW = 5;  // With fewer columns than this, turning a product repays a copy of its left side.
constexpr int64_t SHARED_WORK = 1 << 21;  // So many multiplications repay waking other threads.

int64_t parts(int64_t whole, int64_t size) { return (whole + size - 1) / size; }

// One matrix or a stack of them. `next`, `down` and `across` are the strides.
struct Matrix {
  float* data;
  int64_t count, rows, columns, next, down, across;

  static Matrix of(AtenTensorHandle tensor) {
    void* data;
    int64_t axes, *sizes, *strides;
    aoti_torch_get_data_ptr(tensor, &data);
    aoti_torch_get_dim(tensor, &axes);
    aoti_torch_get_sizes(tensor, &sizes);
    aoti_torch_get_strides(tensor, &strides);
    const int64_t row = axes - 2;
    return {(float*)data, row ? sizes[0] : 1, sizes[row], sizes[row + 1], strides[0], strides[row], strides[row + 1]};
  }

  Matrix block(int64_t index, int64_t row, int64_t height, int64_t column, int64_t width) const {
    float* corner = data + index * next + row * down + column * across;
    return {corner, 1, std::min(height, rows - row), std::min(width, columns - column), 0, down, across};
  }

  Matrix transposed() const { return {data, count, columns, rows, next, across, down}; }

  bool has_rows() const {
    return (across == 1 || columns == 1) && (rows == 1 || (columns <= down && down <= LONGEST_STEP));
  }

  Matrix copied_to(float* to) const {
    if (down == 1) fbgemm::transpose_simd<float>(columns, rows, data, across, to, columns);
    else for (int64_t i = 0; i < rows * columns; i++) to[i] = data[i / columns * down + i % columns * across];
    return {to, 1, rows, columns, 0, columns, 1};
  }

  // The block as brgemm reads it, row by row. It is copied to `spare` if it lies otherwise.
  Matrix by_rows(float* spare) const {
    if (!has_rows()) return copied_to(spare);
    return {data, 1, rows, columns, 0, rows == 1 ? columns : down, 1};
  }
};

// Unless `left` has rows, it has at most WIDTH of them.
void multiply(const Matrix& out, const Matrix& left, const Matrix& right) {
  alignas(64) float spare_left[WIDTH * DEPTH], spare_right[DEPTH * WIDTH];
  for (int64_t k = 0; k < left.columns; k += DEPTH) {
    const Matrix a = left.block(0, 0, left.rows, k, DEPTH).by_rows(spare_left);
    for (int64_t n = 0; n < right.columns; n += WIDTH) {
      const Matrix b = right.block(0, k, DEPTH, n, WIDTH).by_rows(spare_right);
      at::native::cpublas::brgemm(a.rows, b.columns, a.columns, a.down, b.down, out.rows == 1 ? out.columns : out.down,
                                  k > 0, a.data, b.data, out.data + n, false);
    }
  }
}

// A narrow result would fill only a part of each vector, so its transpose is worked out.
void multiply_turned(const Matrix& out, const Matrix& left, const Matrix& right) {
  alignas(64) float spare[WIDTH * WIDTH];
  const Matrix turned = {spare, 1, out.columns, out.rows, 0, out.rows, 1};
  multiply(turned, right.transposed(), left.transposed());
  turned.transposed().copied_to(out.data);
}

// Each number is summed by one thread in a fixed order, so that a run repeats.
[[maybe_unused]] __attribute__((noinline))
AOTITorchError aoti_torch_cpu_product(AtenTensorHandle result, AtenTensorHandle first, AtenTensorHandle second) {
  const Matrix out = Matrix::of(result), left = Matrix::of(first), right = Matrix::of(second);
  const int64_t depth = left.columns;
  const bool large = out.count * out.rows * out.columns * depth >= SHARED_WORK;
  const int threads = large ? at::get_num_threads() : 1;
  const bool turned = out.columns < std::min(out.rows, left.has_rows() ? NARROW : WIDTH);
  const int64_t most_rows = left.has_rows() && !turned ? MOST_ROWS : WIDTH;
  const int64_t height = std::clamp(parts(out.rows, threads), WIDTH, most_rows), high = parts(out.rows, height);
  const int64_t width = out.count * high >= threads ? out.columns : WIDTH, wide = parts(out.columns, width);
  const auto work = [&](int64_t task) {
    const int64_t index = task / wide / high, m = task / wide % high * height, n = task % wide * width;
    (turned ? multiply_turned : multiply)(out.block(index, m, height, n, width), left.block(index, m, height, 0, depth),
                                          right.block(index, 0, depth, n, width));
  };
  if (threads == 1) {
    for (int64_t task = 0; task < out.count * high * wide; task++) work(task);
  } else {
#pragma omp parallel for num_threads(threads)
    for (int64_t task = 0; task < out.count * high * wide; task++) work(task);
  }
  return AOTI_TORCH_SUCCESS;
}

}  // namespace
