// Hopper's asynchronous matrix product, wgmma. Each warp computes its own 16 rows.
//
// A GPU may read the operands at any time from issue to retirement, so they are read at both ends and
// must agree. In between, the accumulators hold NaN.
#include <algorithm>
#include <deque>

#include "descriptor.h"
#include "product.h"

namespace emulator {
namespace {

// A signalling NaN, so that even scaling it changes its bits.
constexpr u32 kInFlight = 0x7fa0dead;

struct Start {
  WgmmaForm form;
  float* c;
  const u32* a_registers;  // or null, for the descriptor `a`
  u64 a, b;
  bool accumulates;

  static void run(const Start* lanes);
};

struct Operands {
  Left a;
  u32 b[8 * kMaxWidth];

  void read(const Start* lanes) {
    if (lanes->a_registers) {
      for (int l = 0; l < 32; ++l)
        for (int j = 0; j < 4; ++j) a.of_lane(l, j) = lanes[l].a_registers[j];
    } else if (lanes->form.transposed_a) {
      unsigned short columns[16][64];
      Descriptor(lanes->a).read_mn_major(reinterpret_cast<u32*>(columns), 64);
      for (int i = 0; i < 16 * 8; ++i) {
        const int row = current_warp() % 4 * 16 + i / 8, k = i % 8 * 2;
        a.words[i % 8][i / 8] = columns[k][row] | u32(columns[k + 1][row]) << 16;
      }
    } else {
      u32 rows[16 * 8];
      Descriptor(lanes->a).read_k_major(rows, current_warp() % 4 * 16, 16);
      for (int i = 0; i < 16 * 8; ++i) a.words[i % 8][i / 8] = rows[i];
    }
    const Descriptor right(lanes->b);
    lanes->form.transposed ? right.read_mn_major(b, lanes->form.width) : right.read_k_major(b, 0, lanes->form.width);
  }
};

struct Product {
  Start lanes[32];
  u32 group;
  bool continues;  // on the accumulators of the one before, in its group; they then stay out of the lanes
  Operands operands;
  u32 c_at_issue[32][kMaxWidth / 2];

  Product() {}  // leaves the large arrays unfilled

  int count() const { return lanes->form.width / 2; }
  u32* c_of(int lane) const { return reinterpret_cast<u32*>(lanes[lane].c); }

  void take_accumulators() {
    for (int l = 0; l < 32; ++l) {
      memcpy(c_at_issue[l], c_of(l), 4 * count());
      std::fill_n(c_of(l), count(), kInFlight);
    }
  }

  void gather_accumulators(Column* c) const {
    u32 changed = 0;
    for (int l = 0, n = count(); l < 32; ++l) {
      for (int i = 0; i < n; ++i) changed |= c_of(l)[i] ^ kInFlight;
      for (int i = 0; i < n; i += 4)
        for (int j = 0; j < 4; ++j) accumulator(c + 2 * i, l, j) = bit_cast<float>(c_at_issue[l][i + j]);
    }
    if (changed) fail("an accumulator was overwritten while a wgmma was in flight");
  }

  void check_operands() const {
    Operands now;
    now.read(lanes);
    if (memcmp(&now.a, &operands.a, sizeof now.a))
      fail("%s overwritten while a wgmma was in flight",
           lanes->a_registers ? "A registers went out of scope or were" : "the tile of A was");
    if (memcmp(now.b, operands.b, 32 * lanes->form.width))
      fail("the tile of B at shared byte %u was overwritten while a wgmma was in flight", Descriptor(lanes->b).start);
  }
};

struct WgmmaQueue {
  std::deque<Product> products;
  u32 open_group = 0;
  bool fenced = false;

  // The oldest product's results go to the lanes, except those that a later product has taken.
  void scatter_accumulators(Column* c) {
    const Product& oldest = products[0];
    for (int i = 0; i < oldest.count(); ++i) {
      const auto place_in = [&](const Product& later) -> u64 { return oldest.c_of(0) + i - later.c_of(0); };
      const auto successor = std::find_if(products.begin() + 1, products.end(),
                                          [&](const Product& later) { return place_in(later) < u64(later.count()); });
      const bool is_taken = successor != products.end();
      for (int l = 0; l < 32; ++l)
        (is_taken ? successor->c_at_issue[l][place_in(*successor)] : oldest.c_of(l)[i]) =
            bit_cast<u32>(accumulator(c, l, i));
    }
  }
};
WgmmaQueue wgmma_queues[kMaxWarps];

void Start::run(const Start* lanes) {
  WgmmaQueue& queue = wgmma_queues[current_warp()];
  if (!queue.fenced) fail("a wgmma with no wgmma_fence since the last wait");
  for (int l = 1; l < 32; ++l)
    if (lanes[l].a != lanes->a || lanes[l].b != lanes->b || lanes[l].accumulates != lanes->accumulates ||
        lanes[l].form.width != lanes->form.width)
      fail("the lanes of a warp disagree about a wgmma");
  const Product* last = queue.products.empty() ? nullptr : &queue.products.back();
  Product& product = queue.products.emplace_back();
  std::copy_n(lanes, 32, product.lanes);
  product.group = queue.open_group;
  product.continues =
      last && last->group == product.group && last->lanes->c == lanes->c && last->count() == product.count();
  product.operands.read(lanes);
  if (!product.continues) product.take_accumulators();
}

struct Fence {
  static void run(const Fence*) { wgmma_queues[current_warp()].fenced = true; }
};

struct Commit {
  static void run(const Commit*) { ++wgmma_queues[current_warp()].open_group; }
};

struct Wait {
  int pending;

  static void run(const Wait* lanes) {
    WgmmaQueue& queue = wgmma_queues[current_warp()];
    auto& products = queue.products;
    queue.fenced = false;
    Column c[kMaxWidth];
    for (; !products.empty() && products[0].group + lanes->pending < queue.open_group; products.pop_front()) {
      const Product& product = products[0];
      const WgmmaForm form = product.lanes->form;
      product.check_operands();
      if (!product.continues) product.gather_accumulators(c);
      if (!product.lanes->accumulates) std::fill_n(c, form.width, Column{});
      multiply(form.format, c, product.operands.a, product.operands.b, form.width, form.transposed);
      if (products.size() == 1 || !products[1].continues) queue.scatter_accumulators(c);
    }
  }
};

}  // namespace

void wgmma_fence() { run_collective(Fence{}); }
void wgmma_commit() { run_collective(Commit{}); }
void wgmma_wait(int pending) { run_collective(Wait{pending}); }

void wgmma_start(WgmmaForm form, float* c, const u32* a_registers, u64 a, u64 b, bool accumulates) {
  run_collective(Start{form, c, a_registers, a, b, accumulates});
}

void reset_wgmma() {
  WgmmaQueue& queue = wgmma_queues[current_warp()];
  queue.products.clear();
  queue.fenced = false;
}

void check_wgmma_retired() {
  if (!wgmma_queues[current_warp()].products.empty()) fail("a warp returned with a wgmma in flight");
}

}  // namespace emulator
