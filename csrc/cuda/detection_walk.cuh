// detection_output as one walk in rank order that stops at K rows, with one block per image.
//
// The block opens up to 512 anchors, those with the best keys. No other anchor has a candidate
// before the last of those keys, so the candidates up to it are the next stretch of the whole
// ranking. They are sorted, decoded and suppressed a tile at a time, and then more anchors are
// opened.
#pragma once

#include "cuda/block/select.cuh"
#include "cuda/detection_rows.cuh"

namespace detops::cuda {

// A selection that falls short of a tile by this many is good enough.
constexpr int kSelectionSlack = kDetectionTile / 4;

DETOPS_INLINE bool threshold_adapts(double threshold, double eta) {
  return eta < 1 && threshold > 0.5;
}

// Across classes, a box past max_per_class fills no row but still suppresses.
DETOPS_INLINE bool keeps_more_than_rows(const DetectionProblem& problem) {
  return problem.class_agnostic && problem.max_per_class < problem.max_detections;
}

template <class S, class Score>
struct WalkMemory {
  int64_t list_capacity, kept_capacity;
  RankKey<Score>* lists;  // [images, list_capacity]: the candidates of the open anchors
  Candidate<S>* kept;     // [images, kept_capacity]
  uint32_t* counters;     // [images, num_counters]
};

// A candidate that meets the better survivors one by one. An adaptive threshold falls with each of
// its label and applies to all of them, so it is the highest IoU that counts.
template <class S>
class Contender {
 public:
  DETOPS_DEVICE Contender(const DetectionProblem& problem, const Candidate<S>& candidate)
      : self_(candidate),
        eta_(problem.eta),
        exact_threshold_(problem.iou_threshold),
        threshold_(iou_threshold_as<S>(problem.iou_threshold)) {}

  DETOPS_DEVICE bool alive() const { return !self_.dropped && !(highest_ > threshold_); }

  // Which of 32 candidates would matter to this one, if they survived.
  DETOPS_DEVICE uint32_t nearby(const Candidate<S>* others) const {
    return alive() ? nearby_bits(others, self_, adapts() || threshold_ < 0) : 0;
  }

  // `lanes` picks nearby survivors. Their order makes no difference.
  DETOPS_DEVICE void meet(const Candidate<S>* others, uint32_t lanes) {
    for (; lanes && alive(); lanes &= lanes - 1) {
      const Box<S>& box = others[lowest_lane(lanes)].box;
      if (may_intersect(box, self_.box) || threshold_ < 0) {
        highest_ = max(highest_, iou(box, self_.box));
      }
      if (adapts()) {
        exact_threshold_ = decayed_threshold(exact_threshold_, eta_);
        threshold_ = iou_threshold_as<S>(exact_threshold_);
      }
    }
  }

 private:
  DETOPS_DEVICE bool adapts() const { return threshold_adapts(exact_threshold_, eta_); }

  const Candidate<S> self_;
  const double eta_;
  double exact_threshold_;
  S threshold_, highest_ = -kInfinity<S>;
};

// Every thread of the block must make the same calls.
template <class S, class Score>
class ImageWalk {
 public:
  using Key = RankKey<Score>;

  DETOPS_DEVICE ImageWalk(const ScoreTable<Score>& table, const WalkMemory<S, Score>& memory,
                          int64_t image)
      : table_(table),
        problem_(table.problem),
        image_(image),
        best_(table.best + table.slot(image, 0)),
        list_(memory.lists + image * memory.list_capacity),
        kept_(memory.kept + image * memory.kept_capacity),
        writer_(table, image, memory.counters) {}

  DETOPS_DEVICE void run() {
    for (bool goes_on = true; goes_on;) {
      const Selection anchors = select(best_, problem_.num_anchors, 0);
      if (anchors.size == 0) break;
      const uint32_t listed = open(anchors);
      Key lowest = 0;
      do {
        const Selection tile = select(list_, listed, lowest);
        settle(tile.size);
        goes_on = writer_.rows_left() > 0 && narrow_search();
        lowest = tile.cut + 1;  // 0 after the last tile
      } while (goes_on && lowest);
    }
    writer_.pad();
  }

 private:
  static constexpr int kLanes = 8;

  struct Shared {
    Candidate<S> boxes[kDetectionTile];
    Key keys[kDetectionTile];
    uint32_t kept_lanes[kDetectionTile / kWarpSize];
    uint32_t num_selected, num_listed, num_crowded;
  };

  struct Selection {
    int size;
    Key cut;  // no key up to this was left out; kNoKey if none was at all
  };

  static DETOPS_DEVICE Shared& shared() { return block_shared<Shared>(); }

  // Puts in shared().keys, in any order, up to a tile of the best `keys` from `lowest` on.
  static DETOPS_DEVICE Selection select(const Key* keys, int64_t count, Key lowest) {
    constexpr int kLoads = 4;  // that wait for memory together
    const auto for_each_key = [&](auto visit) {
      for (int64_t first = threadIdx.x; first < count; first += kLoads * kDetectionTile) {
        Key loaded[kLoads];
        DETOPS_UNROLL
        for (int j = 0; j < kLoads; ++j) {
          const int64_t i = first + j * kDetectionTile;
          loaded[j] = i < count ? keys[i] : kNoKey<Key>;
        }
        DETOPS_UNROLL
        for (const Key key : loaded) {
          if (key >= lowest && key != kNoKey<Key>) visit(key);
        }
      }
    };
    if (threadIdx.x == 0) shared().num_selected = shared().num_listed = shared().num_crowded = 0;
    const Key cut = block_select<Key>(kDetectionTile, kSelectionSlack, for_each_key);
    for_each_key([&](Key key) {
      if (key <= cut) shared().keys[atomic_add(&shared().num_selected, 1)] = key;
    });
    __syncthreads();
    return {static_cast<int>(shared().num_selected), cut};
  }

  DETOPS_DEVICE void list(Key key) const { list_[atomic_add(&shared().num_listed, 1)] = key; }

  // kLanes lanes read the anchor of `first`, unless that is kNoKey. The whole warp must make the
  // call. Candidates that can no longer matter are forgotten.
  DETOPS_DEVICE void list_between(Key first, Key cut) const {
    const uint32_t anchor = table_.anchor_of(key_index(first));
    Key next = kNoKey<Key>;
    if (first != kNoKey<Key>) {
      const int level = problem_.level_of(anchor);
      table_.template for_each_candidate<kLanes>(
          image_, anchor, table_.terms_of(image_, anchor), [&](int label, Key key) {
            if (key < first || key >= next || !writer_.quotas().matters(level, label)) return;
            if (key <= cut) {
              list(key);
            } else {
              next = key;
            }
          });
    }
    next = warp_reduce<kLanes>(next, Min{});
    if (first != kNoKey<Key> && threadIdx.x % kLanes == 0) best_[anchor] = next;
  }

  // Lists the selected anchors' candidates up to the cut, and returns their number. Each anchor's
  // best key moves past the cut.
  DETOPS_DEVICE uint32_t open(const Selection& anchors) {
    Key* crowded = shared().keys;  // anchors that may have several, and whose scores must be read
    const Key first =
        static_cast<int>(threadIdx.x) < anchors.size ? crowded[threadIdx.x] : kNoKey<Key>;
    __syncthreads();
    if (first != kNoKey<Key>) {
      const uint32_t anchor = table_.anchor_of(key_index(first));
      const Key next = table_.runner_up_key(image_, anchor);
      if (next == kNoKey<Key> || next > anchors.cut) {
        list(first);
        best_[anchor] = next;
      } else {
        crowded[atomic_add(&shared().num_crowded, 1)] = first;
      }
    }
    __syncthreads();
    const int count = shared().num_crowded;
    for (int i = warp_id() * kWarpSize / kLanes; i < count; i += kDetectionTile / kLanes) {
      const int mine = i + lane_id() / kLanes;
      list_between(mine < count ? crowded[mine] : kNoKey<Key>, anchors.cut);
    }
    __syncthreads();
    const uint32_t listed = shared().num_listed;
    __syncthreads();
    return listed;
  }

  // Leaves the selected keys in rank order. They are unique, so counting finds their places.
  static DETOPS_DEVICE void sort_selected(int size) {
    const bool present = static_cast<int>(threadIdx.x) < size;
    Key* keys = shared().keys;
    const Key key = present ? keys[threadIdx.x] : 0;
    int place = 0;
    for (int i = 0; present && i < size; ++i) place += keys[i] < key;
    __syncthreads();
    if (present) keys[place] = key;
    __syncthreads();
  }

  DETOPS_DEVICE void settle(int size) {
    sort_selected(size);
    const bool present = static_cast<int>(threadIdx.x) < size;
    const uint32_t index = present ? key_index(shared().keys[threadIdx.x]) : 0;
    const Candidate<S> mine = writer_.enter(present, index)
                                  ? decode_candidate<S>(table_, image_, index)
                                  : Candidate<S>{{}, 0, index, true};
    Contender<S> contender(problem_, mine);
    meet_earlier_tiles(contender);
    shared().boxes[threadIdx.x] = mine;
    __syncthreads();
    const bool survives = resolve(contender, size);

    const bool has_row = writer_.emit(survives, mine);
    const bool is_kept = keeps_more_than_rows(problem_) ? survives : has_row;
    const Scanned<int> place = block_count(is_kept);
    if (is_kept) kept_[num_kept_ + place.before] = mine;
    num_kept_ += place.total;
  }

  DETOPS_DEVICE void meet_earlier_tiles(Contender<S>& contender) const {
    Candidate<S>* boxes = shared().boxes;
    for (int64_t first = 0; first < num_kept_; first += kDetectionTile) {
      const int count = min<int64_t>(num_kept_ - first, kDetectionTile);
      if (first + threadIdx.x < num_kept_) boxes[threadIdx.x] = kept_[first + threadIdx.x];
      __syncthreads();
      for (int i = 0; i < count; i += kWarpSize) {
        contender.meet(&boxes[i], contender.nearby(&boxes[i]) & first_lanes(count - i));
      }
      __syncthreads();
    }
  }

  // Returns the warp's survivors. In each round, a lane that waits for no earlier one is decided.
  static DETOPS_DEVICE uint32_t resolve_warp(Contender<S>& contender, const Candidate<S>* boxes,
                                             uint32_t awaited) {
    while (ballot(awaited && contender.alive())) {
      const uint32_t alive = ballot(contender.alive()), kept = alive & ballot(!awaited);
      contender.meet(boxes, awaited & kept);
      awaited &= alive & ~kept;
    }
    return ballot(contender.alive());
  }

  // One warp after another finds its survivors, and the later warps meet them.
  DETOPS_DEVICE bool resolve(Contender<S>& contender, int size) const {
    int64_t wanted = problem_.max_per_class == kNoLimit ? writer_.rows_left() : kNoLimit;
    int warp = 0;
    for (; warp * kWarpSize < size && wanted > 0; ++warp) {
      const Candidate<S>* boxes = &shared().boxes[warp * kWarpSize];
      const uint32_t nearby = warp_id() >= warp ? contender.nearby(boxes) : 0;
      if (warp == warp_id()) {
        const uint32_t kept = resolve_warp(contender, boxes, nearby & lanes_below());
        if (lane_id() == 0) shared().kept_lanes[warp] = kept;
      }
      __syncthreads();
      const uint32_t kept = shared().kept_lanes[warp];
      wanted -= __popc(kept);
      if (warp_id() > warp) contender.meet(boxes, nearby & kept);
    }
    return warp_id() < warp && contender.alive();
  }

  // Forgets the anchors of the levels that no longer matter. Returns whether any row can still
  // come.
  DETOPS_DEVICE bool narrow_search() {
    if (num_counters(problem_) == 0) return true;
    const QuotaCounts& quotas = writer_.quotas();
    bool rows_can_come = false;
    for (int level = 0; level < problem_.num_levels; ++level) {
      if (closed_levels_ >> level & 1) continue;
      bool level_matters = false;
      for (int label = threadIdx.x; label < problem_.num_classes; label += kDetectionTile) {
        if (!quotas.matters(level, label)) continue;
        level_matters = true;
        rows_can_come |= !quotas.output_is_full(label);
      }
      if (__syncthreads_or(level_matters)) continue;
      closed_levels_ |= 1u << level;
      const int64_t begin = level ? problem_.level_ends[level - 1] : 0;
      for (int64_t i = begin + threadIdx.x; i < problem_.level_ends[level]; i += kDetectionTile) {
        best_[i] = kNoKey<Key>;
      }
    }
    return __syncthreads_or(rows_can_come);
  }

  const ScoreTable<Score>& table_;
  const DetectionProblem& problem_;
  const int64_t image_;
  Key *const best_, *const list_;
  Candidate<S>* const kept_;
  RowWriter<Score> writer_;
  int64_t num_kept_ = 0;
  uint32_t closed_levels_ = 0;
};

template <class S, class Score>
DETOPS_KERNEL(kDetectionTile)
void walk_candidates(ScoreTable<Score> table, WalkMemory<S, Score> memory) {
  ImageWalk<S, Score>(table, memory, blockIdx.x).run();
}

}  // namespace detops::cuda
