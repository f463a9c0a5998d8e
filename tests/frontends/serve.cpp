// Runs a package from C++, with no Python. It takes the package, a file of floats, and their shape.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <ATen/ops/from_file.h>

#include <cstdio>
#include <string>

int main(int count, char** arguments) {
  std::vector<int64_t> shape;
  for (int at = 3; at < count; at++) shape.push_back(std::stoll(arguments[at]));
  at::Tensor x = at::from_file(arguments[2], false, c10::multiply_integers(shape), at::kFloat).view(shape);
  at::Tensor y = torch::inductor::AOTIModelPackageLoader(arguments[1]).run({x})[0];
  return std::fwrite(y.data_ptr(), 1, y.nbytes(), stdout) != y.nbytes();
}
