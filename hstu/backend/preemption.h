#pragma once

namespace reckv {

// Lets other work by, at finer points than a pass's waits for its layers.
class Preemption {
 public:
  virtual ~Preemption() = default;

  // Any thread of the pass may ask, and does so often.
  virtual bool IsDue() const = 0;
  // Runs on the pass's own thread once its others have stopped, and returns when it may go on.
  virtual void Pause() = 0;
};

}  // namespace reckv
