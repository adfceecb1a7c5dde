#include "cc/ops/settings.h"

#include <atomic>

namespace sluice {
namespace {

std::atomic<bool> is_enabled{false};

}  // namespace

bool IsEnabled() { return is_enabled.load(); }
void SetEnabled(bool enabled) { is_enabled.store(enabled); }

}  // namespace sluice
