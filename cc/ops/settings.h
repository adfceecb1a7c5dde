// Process-wide switches shared by the graph passes and the Python module.
#ifndef SLUICE_CC_OPS_SETTINGS_H_
#define SLUICE_CC_OPS_SETTINGS_H_

namespace sluice {

// The `executor_type` that runs a planned function on the thread that calls it.
inline constexpr char kExecutorName[] = "SLUICE";

// Whether `sluice.enable()` is in force, so that graphs without Sluice ops may be changed.
bool IsEnabled();
void SetEnabled(bool enabled);

}  // namespace sluice

#endif  // SLUICE_CC_OPS_SETTINGS_H_
