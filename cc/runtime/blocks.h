// Memory for buffers. Large blocks are kept for reuse, up to a limit for the whole process.
//
// `malloc` returns them to the system at the end of each call, and touching fresh pages in the next
// one can take as long as a loop's arithmetic does.
#ifndef SLUICE_CC_RUNTIME_BLOCKS_H_
#define SLUICE_CC_RUNTIME_BLOCKS_H_

#include <cstddef>

namespace sluice {

// Null when memory is short.
void* AllocateBlock(size_t bytes);
void FreeBlock(void* block);

// Gives back all that is kept.
void ReleaseSpareBlocks();

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_BLOCKS_H_
