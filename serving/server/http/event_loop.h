// A thread that serves HTTP connections.
#pragma once

#include <pthread.h>

#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <deque>
#include <functional>
#include <memory_resource>
#include <thread>

namespace reckv::serving {

using KeepRunning = boost::asio::executor_work_guard<boost::asio::io_context::executor_type>;

// Posts one small handler at a time, in memory of its own, so that posting cannot fail.
class HandlerSlot {
 public:
  template <typename Handler>
  void Post(boost::asio::io_context& context, Handler handler) noexcept {
    memory_.release();
    context.get_executor().post(std::move(handler),
                                std::pmr::polymorphic_allocator<std::byte>(&memory_));
  }

 private:
  alignas(std::max_align_t) std::array<std::byte, 128> bytes_;
  std::pmr::monotonic_buffer_resource memory_{bytes_.data(), bytes_.size()};
};

class EventLoop {
 public:
  EventLoop() : thread_(&EventLoop::Run, this) {}
  // Waits until no handler is pending.
  ~EventLoop() {
    running_.reset();
    thread_.join();
  }

  boost::asio::io_context& context() { return context_; }

  // For the loop's own thread. Every socket that is ready is served between two turns, so work
  // that takes no turn waits for at most one, however many are queued.
  void TakeTurn(std::function<void()> work) {
    turns_.push_back(std::move(work));
    if (!turning_) NextTurn();
  }

 private:
  void NextTurn() {
    turning_ = !turns_.empty();
    if (!turning_) return;
    const std::function<void()> work = std::move(turns_.front());
    turns_.pop_front();
    next_turn_.Post(context_, [this] { NextTurn(); });
    work();
  }

  void Run() {
    pthread_setname_np(pthread_self(), "reckv-http");
    while (!context_.stopped()) {
      try {
        context_.run();
      } catch (const std::exception&) {  // The handler has let go of its connection, which closes.
      }
    }
  }

  HandlerSlot next_turn_;
  boost::asio::io_context context_{1};
  KeepRunning running_{context_.get_executor()};
  std::deque<std::function<void()>> turns_;
  bool turning_ = false;
  std::thread thread_;
};

}  // namespace reckv::serving
