// A user's kernel that has static shared memory beside the dynamic. It prints what each launch did.

#include <cstdio>
#include <jax_ops/launch.cuh>
#include <thread>

constexpr int kStatic = 40 * 1024, kThreads = 256;

// Fills both kinds of memory with ones, and counts them.
__global__ void count_bytes(int dynamic, int* count) {
  __shared__ char fixed[kStatic];
  extern __shared__ char rest[];
  const auto byte = [&](int i) -> char& { return i < kStatic ? fixed[i] : rest[i - kStatic]; };
  for (int i = threadIdx.x; i < kStatic + dynamic; i += kThreads) byte(i) = 1;
  __syncthreads();
  int ones = 0;
  for (int i = threadIdx.x; i < kStatic + dynamic; i += kThreads) {
    ones += byte(kStatic + dynamic - 1 - i);
  }
  atomicAdd(count, ones);
}

void run(const char* name, int dynamic, int launches) {
  try {
    int *count, found;
    jax_ops::check(cudaMalloc(&count, sizeof found));
    jax_ops::check(cudaMemset(count, 0, sizeof found));
    for (int i = 0; i < launches; ++i) {
      jax_ops::launch(count_bytes, 1, kThreads, dynamic, nullptr, dynamic, count);
    }
    jax_ops::check(cudaMemcpy(&found, count, sizeof found, cudaMemcpyDeviceToHost));
    std::printf("%s: %s\n", name, found == launches * (kStatic + dynamic) ? "right" : "wrong");
  } catch (const std::exception& error) {
    std::printf("%s: %s\n", name, error.what());
  }
}

int main() {
  const int room = jax_ops::shared_limit() - kStatic;
  run("48 KB in all", 8 * 1024, 1);
  run("more only together", 16 * 1024, 1);
  run("the limit", room, 1);
  run("over the limit", room + 1, 1);
  std::thread other(run, "small beside large", 16 * 1024, 200);
  run("large beside small", room, 200);
  other.join();
}
