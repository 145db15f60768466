// Settles one window of ranked candidates after another, in three launches each: drop those that an
// earlier window's survivor suppresses, compare the rest in pairs, and resolve. A candidate depends
// only on better survivors, so this equals the sequential walk.
#include "cuda/block/resolve.cuh"
#include "cuda/block/scan.cuh"
#include "cuda/kept_tree.cuh"
#include "cuda/suppress.cuh"

namespace detops::cuda {
namespace {

constexpr int kTile = 128;
constexpr int kResolveThreads = 1024, kResolveWarps = kResolveThreads / kWarpSize;
constexpr int kSearchWarps = 4;
// Enough blocks to fill a large GPU with one image.
constexpr int64_t kMaxKeptSlices = 64;
// Up to these, scanning all survivors is estimated to cost less than building the tree.
constexpr int64_t kMaxScannedSize = 1 << 15, kMaxScannedLimit = 1 << 13;

template <class S>
struct Window {
  Suppression<S> job;
  S threshold;
  int64_t start;
  int size;
  uint32_t* matrix;  // [images, words, size]

  DETOPS_DEVICE Candidate<S>* candidates(int64_t image) const {
    return job.ranked + image * job.size + start;
  }

  DETOPS_DEVICE int64_t kept_before(int64_t image) const { return start ? job.counts[image] : 0; }

  DETOPS_DEVICE bool is_needless(int64_t image) const {
    return start && (job.counts[image] == job.limit || candidates(image)->index == kExcluded);
  }

  // Bit b says whether candidate 32 * word + b would suppress candidate i. It is written only if i
  // is not dropped, and only up to the word that holds i.
  DETOPS_DEVICE uint32_t& rivals(int64_t image, int word, int i) const {
    return matrix[(image * ceil_div(size, kWarpSize) + word) * size + i];
  }
};

template <class S, int kSize = kTile>
struct Tile {
  Candidate<S> of_thread[kSize];
};

// A block owns tile x of the window of image z, and every gridDim.y-th tile of the survivors.
template <class S>
DETOPS_KERNEL(kTile)
void drop_by_scan(Window<S> window) {
  const int64_t image = blockIdx.z;
  if (window.is_needless(image)) return;
  auto& tile = block_shared<Tile<S>>().of_thread;
  const int i = grid_thread();
  // Other blocks may be storing to `dropped`, so this reads around it.
  Candidate<S>& stored = window.candidates(image)[min(i, window.size - 1)];
  const Candidate<S> mine = {stored.box, stored.label, 0, false};

  const Candidate<S>* kept = window.job.kept + image * window.job.limit;
  const int64_t num_kept = window.kept_before(image);
  bool dropped = false;
  for (int64_t first = blockIdx.y * kTile; first < num_kept; first += gridDim.y * kTile) {
    const int count = min<int64_t>(num_kept - first, kTile);
    tile[threadIdx.x] = kept[min<int64_t>(first + threadIdx.x, num_kept - 1)];
    __syncthreads();
    for (int j = 0; j < count && !dropped; j += kWarpSize) {
      dropped = rival_bits(&tile[j], count - j, mine, window.threshold);
    }
    __syncthreads();
  }
  if (dropped) stored.dropped = true;
}

// A warp owns one candidate of image y.
template <class S>
DETOPS_KERNEL(kSearchWarps* kWarpSize)
void drop_by_search(Window<S> window, KeptTree<S> tree) {
  const int64_t image = blockIdx.y, i = grid_thread() / kWarpSize;
  if (i >= window.size || window.is_needless(image)) return;
  Candidate<S>& stored = window.candidates(image)[i];
  const Candidate<S> mine = stored;
  if (mine.dropped) return;
  if (tree.any_suppresses(image, mine, window.threshold) && lane_id() == 0) stored.dropped = true;
}

// A block compares tile x of the window of image z with the 32 candidates of word y, unless those
// rank after it.
template <class S>
DETOPS_KERNEL(kTile)
void compare_pairs(Window<S> window) {
  const int64_t image = blockIdx.z;
  const int i = grid_thread(), first = blockIdx.y * kWarpSize;
  if (blockIdx.y * kWarpSize / kTile > blockIdx.x || window.is_needless(image)) return;
  auto& better = block_shared<Tile<S, kWarpSize>>().of_thread;
  const Candidate<S>* candidates = window.candidates(image);
  const Candidate<S> mine = candidates[min(i, window.size - 1)];
  if (warp_id() == 0) better[lane_id()] = candidates[min(first + lane_id(), window.size - 1)];
  __syncthreads();

  if (i < first || i >= window.size || mine.dropped) return;
  window.rivals(image, blockIdx.y, i) = rival_bits(better, i - first, mine, window.threshold);
}

struct alignas(16) KeptBits {
  uint32_t word[kWindow / kWarpSize];
};

// A block owns the window of one image, and takes one candidate per thread at a time.
template <class S>
DETOPS_KERNEL(kResolveThreads)
void resolve_window(Window<S> window, KeptTree<S> tree) {
  const int64_t image = blockIdx.x;
  if (window.is_needless(image)) return;
  auto& kept = block_shared<KeptBits>().word;
  const Suppression<S>& job = window.job;
  const Candidate<S>* candidates = window.candidates(image);

  int64_t num_kept = window.kept_before(image);
  for (int first = 0; first < window.size && num_kept < job.limit; first += blockDim.x) {
    const int i = first + threadIdx.x, first_word = first / kWarpSize;
    bool alive = i < window.size && !candidates[i].dropped;
    uint32_t rivals[kResolveWarps];
    for (int word = 0;; word += kResolveWarps) {
      const int count = alive ? i / kWarpSize - word : 0;
      DETOPS_UNROLL
      for (int w = 0; w < kResolveWarps; ++w) {
        rivals[w] = w < count ? window.rivals(image, word + w, i) : 0;
      }
      if (word == first_word) break;
      alive &= !any_is_kept(rivals, &kept[word]);
    }
    const uint32_t rivals_in_warp = alive ? window.rivals(image, i / kWarpSize, i) : 0;
    alive = block_resolve(alive, rivals, rivals_in_warp, &kept[first_word]);

    const Scanned<int> place = block_count(alive);
    const int64_t slot = num_kept + place.before;
    num_kept += place.total;
    if (alive && slot < job.limit) {
      job.kept[image * job.limit + slot] = candidates[i];
      if (tree.height) tree.mark_kept(image, window.start + i);
    }
  }
  // Every thread read the old count before the barriers of block_resolve.
  if (threadIdx.x == 0) job.counts[image] = min(num_kept, job.limit);
}

}  // namespace

template <class S>
void suppress(Context& context, const Suppression<S>& job, double iou_threshold) {
  if (job.limit == 0) return fill<int64_t>(context, job.counts, job.images, 0);
  const bool search =
      job.size > kMaxScannedSize && job.limit > kMaxScannedLimit && !(iou_threshold < 0);
  const KeptTree<S> tree = search ? build_tree(context, job, iou_threshold) : KeptTree<S>{};

  Window<S> window = {job, iou_threshold_as<S>(iou_threshold), 0, 0, nullptr};
  context.carve([&](Workspace& workspace) {
    const int64_t size = min<int64_t>(job.size, kWindow);
    window.matrix = workspace.take<uint32_t>(job.images * ceil_div(size, kWarpSize) * size);
  });
  for (; window.start < job.size; window.start += kWindow) {
    window.size = min<int64_t>(job.size - window.start, kWindow);
    const int64_t tiles = ceil_div(window.size, kTile);
    if (search && window.start) {
      launch(context, drop_by_search<S>, {ceil_div(window.size, kSearchWarps), job.images},
             kSearchWarps * kWarpSize, window, tree);
    } else {
      const int64_t slices = min(ceil_div(min(window.start, job.limit), kTile), kMaxKeptSlices);
      launch(context, drop_by_scan<S>, {tiles, slices, job.images}, kTile, window);
    }
    launch(context, compare_pairs<S>, {tiles, ceil_div(window.size, kWarpSize), job.images}, kTile,
           window);
    launch(context, resolve_window<S>, job.images,
           min<int>(round_up(window.size, kWarpSize), kResolveThreads), window, tree);
  }
}

template void suppress(Context&, const Suppression<float>&, double);
template void suppress(Context&, const Suppression<double>&, double);

}  // namespace detops::cuda
