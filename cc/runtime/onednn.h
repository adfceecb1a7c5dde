// Gives a node the oneDNN kernel that TensorFlow would have given it in a graph of its own.
#ifndef SLUICE_CC_RUNTIME_ONEDNN_H_
#define SLUICE_CC_RUNTIME_ONEDNN_H_

#include <memory>
#include <string>

namespace tensorflow {
struct NodeProperties;
}  // namespace tensorflow

namespace sluice {

// Returns `node` itself, or a replacement with the same inputs and at least the same outputs.
std::shared_ptr<const tensorflow::NodeProperties> WithOneDnn(
    std::shared_ptr<const tensorflow::NodeProperties> node, const std::string& device);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_ONEDNN_H_
