// Two-dimensional convolutions and their gradients, on channels-last images.
//
// A convolution is the product of gathered patches with the filter. One that keeps its channels
// apart is a sum of shifted images. Either way it shares a pass with the work around it.

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {
namespace {

using N = const Operands&;

// TensorFlow's kernels are as fast beyond these, and need no memory for patches.
constexpr int64_t kMaxPatchElements = 1 << 22;
constexpr int64_t kMaxMultiplications = 24 << 20;
constexpr int64_t kMaxDepthwiseTaps = 100;

// How the filter moves along the rows or the columns of an image.
struct Track {
  int64_t span() const { return (taps - 1) * dilation + 1; }

  int64_t stride, dilation;
  int64_t before = 0, after = 0;  // Padding, which may be negative.
  int64_t taps = 0, outputs = 0;
};
using Tracks = std::array<Track, 2>;

class Settings {
 public:
  explicit Settings(const Node& node)
      : strides_(node.int_list_attr("strides")),
        dilations_(node.int_list_attr("dilations")),
        margins_(node.int_list_attr("explicit_paddings")),
        padding_(node.string_attr("padding")),
        is_depthwise_(node.op[0] == 'D'),
        is_channels_last_(node.string_attr("data_format") == "NHWC") {}

  bool is_depthwise() const { return is_depthwise_; }
  bool has_unit_strides() const { return strides_[1] == 1 && strides_[2] == 1; }
  bool has_unit_dilations() const { return dilations_[1] == 1 && dilations_[2] == 1; }

  bool IsCovered() const {
    const auto is_spatial = [](const std::vector<int64_t>& steps) {
      return steps.size() == 4 && steps[0] == 1 && steps[3] == 1 &&
             std::min(steps[1], steps[2]) >= 1 && std::max(steps[1], steps[2]) <= 1 << 16;
    };
    const auto is_margin = [](int64_t margin) { return 0 <= margin && margin <= 1 << 16; };
    const bool has_margins = margins_.size() == 8 &&
                             std::all_of(margins_.begin(), margins_.end(), is_margin) &&
                             margins_[0] + margins_[1] + margins_[6] + margins_[7] == 0;
    return is_channels_last_ && is_spatial(strides_) && is_spatial(dilations_) &&
           (padding_ == "EXPLICIT" ? has_margins : margins_.empty()) &&
           (!is_depthwise_ || (strides_[1] == strides_[2] && has_unit_dilations()));
  }

  Tracks TracksFor(Sizes image, Sizes filter) const {
    Require(image.size() == 4 && filter.size() == 4 && image[3] == filter[2]);
    Tracks tracks;
    for (int i = 0; i < 2; ++i) {
      Track& track = tracks[i] = {strides_[i + 1], dilations_[i + 1]};
      const int64_t size = image[i + 1];
      track.taps = filter[i];
      if (padding_ == "SAME") {
        const int64_t last_start = (size - 1) / track.stride * track.stride;
        const int64_t total = std::max<int64_t>(last_start + track.span() - size, 0);
        track.before = total / 2;
        track.after = total - track.before;
      } else if (padding_ == "EXPLICIT") {
        track.before = margins_[2 * i + 2];
        track.after = margins_[2 * i + 3];
      }
      const int64_t room = track.before + size + track.after - track.span();
      Require(room >= 0);
      track.outputs = room / track.stride + 1;
    }
    return tracks;
  }

  // The shape of the result, which is also that of the gradient that comes back.
  Dims ResultShape(Sizes image, Sizes filter, const Tracks& tracks) const {
    return {image[0], tracks[0].outputs, tracks[1].outputs,
            is_depthwise_ ? filter[2] * filter[3] : filter[3]};
  }

 private:
  std::vector<int64_t> strides_, dilations_, margins_;
  std::string padding_;
  bool is_depthwise_, is_channels_last_;
};

View WithMargins(N n, View image, const Tracks& tracks) {
  Dims margins(8, 0);
  for (int i = 0; i < 2; ++i) {
    const int64_t before = tracks[i].before, after = tracks[i].after;
    const int64_t cut = std::max<int64_t>(-before, 0);
    image = image.Sliced(i + 1, cut, image.dims[i + 1] - cut + std::min<int64_t>(after, 0));
    margins[2 * i + 2] = std::max<int64_t>(before, 0);
    margins[2 * i + 3] = std::max<int64_t>(after, 0);
  }
  if (margins == Dims(8, 0)) return image;
  return Padded(n, image, margins, n.builder.Scalar(image.type, 0));
}

// One row for each output pixel, with what the filter covers there.
View Patches(N n, const View& image, const Tracks& tracks) {
  const auto& [down, across] = tracks;
  View pixels = WithMargins(n, image, tracks);
  const int64_t height = pixels.dims[1], width = pixels.dims[2], channels = pixels.dims[3];
  const int64_t count = image.dims[0] * down.outputs * across.outputs;
  const int64_t taps = down.taps * across.taps;
  if (taps == 1 && count * channels == pixels.size()) {
    return n.builder.Reshape(pixels, {count, channels});
  }
  Require(count <= kMaxPatchElements / taps / channels && pixels.size() <= INT32_MAX);
  // The taps of one row lie side by side, unless they are dilated.
  const int64_t run = across.dilation == 1 ? across.taps : 1;
  View runs = n.builder.Dense(pixels);
  runs = *runs.Reshaped({pixels.size() / channels, channels});
  runs.dims[0] -= run - 1;
  runs.dims[1] *= run;
  std::vector<int32_t> starts;
  starts.reserve(count * taps / run);
  for (int64_t item = 0; item < image.dims[0]; ++item) {
    for (int64_t y = 0; y < down.outputs; ++y) {
      for (int64_t x = 0; x < across.outputs; ++x) {
        for (int64_t i = 0; i < down.taps; ++i) {
          const int64_t row = item * height + y * down.stride + i * down.dilation;
          for (int64_t j = 0; j < across.taps; j += run) {
            starts.push_back(row * width + x * across.stride + j * across.dilation);
          }
        }
      }
    }
  }
  return *n.builder.Gather(runs, n.builder.Indices(starts), 0).Reshaped({count, taps * channels});
}

// What tap (i, j) of the filter sees of a padded image.
View UnderTap(View image, const Tracks& tracks, int64_t i, int64_t j) {
  const auto& [down, across] = tracks;
  return image.Sliced(1, i * down.dilation, down.outputs, down.stride)
      .Sliced(2, j * across.dilation, across.outputs, across.stride);
}

// `filter` is [rows, columns, channels].
View SumOfShifts(N n, const View& padded, const View& filter, const Tracks& tracks) {
  const int64_t width = tracks[1].outputs, channels = filter.dims[2];
  View sum;
  for (int64_t i = 0; i < filter.dims[0]; ++i) {
    for (int64_t j = 0; j < filter.dims[1]; ++j) {
      // Repeated along a row of the image, the weights let that row be one sweep.
      const View row =
          n.builder.Reshape(filter.At(0, i).At(0, j).WithNewAxis(0, width), {width * channels});
      const View term = n.Map(
          Op::kMul, {UnderTap(padded, tracks, i, j), n.builder.Reshape(row, {width, channels})});
      sum = i + j == 0 ? term : n.Map(Op::kAdd, {term, sum});
    }
  }
  return sum;
}

// A depthwise result has several channels for each of the image's. This gives each its own image.
View Planes(N n, const View& result, int64_t count) {
  const View columns = n.builder.Reshape(result, {result.size() / count, count});
  return *n.builder.Dense(columns.Transposed())
              .Reshaped(
                  {count, result.dims[0], result.dims[1], result.dims[2], result.dims[3] / count});
}

bool KeepsChannelsApart(const Settings& settings, Sizes filter) {
  return settings.is_depthwise() ||
         (filter[2] == 1 && filter[0] * filter[1] * filter[3] <= kMaxDepthwiseTaps &&
          filter[3] <= 4);
}

View Convolve(N n, const View& image, const View& filter, const Tracks& tracks) {
  const View patches = Patches(n, image, tracks);
  const View weights = n.builder.Reshape(filter, {patches.dims[1], filter.dims[3]});
  return n.builder.Reshape(n.builder.Product(patches, weights),
                           {image.dims[0], tracks[0].outputs, tracks[1].outputs, filter.dims[3]});
}

void Forward(N n, const Settings& settings) {
  const View &image = n.in(0), &filter = n.in(1);
  const Tracks tracks = settings.TracksFor(image.shape(), filter.shape());
  if (!KeepsChannelsApart(settings, filter.shape())) {
    n.out() = Convolve(n, image, filter, tracks);
    return;
  }
  const View padded = WithMargins(n, image, tracks);
  const int64_t count = filter.dims[3];
  if (count == 1) {
    n.out() = SumOfShifts(n, padded, filter.At(3, 0), tracks);
    return;
  }
  const View planes = n.builder.Allocate(
      image.type, {count, image.dims[0], tracks[0].outputs, tracks[1].outputs, image.dims[3]});
  for (int64_t k = 0; k < count; ++k) {
    n.builder.Copy(planes.At(0, k), SumOfShifts(n, padded, filter.At(3, k), tracks));
  }
  const View columns = planes.Reshaped({count, planes.size() / count})->Transposed();
  n.out() = n.builder.Reshape(n.builder.Dense(columns),
                              settings.ResultShape(image.shape(), filter.shape(), tracks));
}

// With unit strides, this is a convolution of the gradient with the filter turned round.
void ImageGradient(N n, const Settings& settings) {
  const View image = View::Dense(n.in(1).type, n.list(0), -1);
  const View& gradient = n.in(2);
  View filter = n.in(1);
  Tracks tracks = settings.TracksFor(image.shape(), filter.shape());
  Require(gradient.shape() == Sizes(settings.ResultShape(image.shape(), filter.shape(), tracks)));
  for (int i = 0; i < 2; ++i) {
    Track& track = tracks[i];
    track.before = track.span() - 1 - track.before;
    track.after = track.span() - 1 - track.after;
    track.outputs = image.dims[i + 1];
    filter = filter.Sliced(i, track.taps - 1, track.taps, -1);
  }
  if (!KeepsChannelsApart(settings, filter.shape())) {
    n.out() = Convolve(n, gradient, filter.Transposed(), tracks);
    return;
  }
  const View planes = Planes(n, gradient, filter.dims[3]);
  for (int64_t k = 0; k < filter.dims[3]; ++k) {
    const View part =
        SumOfShifts(n, WithMargins(n, planes.At(0, k), tracks), filter.At(3, k), tracks);
    n.out() = k == 0 ? part : n.Map(Op::kAdd, {part, n.out()});
  }
}

// The most rows, up to `limit`, that divide `count` rows evenly.
int64_t ChunkRows(int64_t count, int64_t limit) {
  int64_t rows = std::min(count, limit);
  while (count % rows != 0) --rows;
  return 4 * rows >= limit ? rows : count;
}

void FilterGradient(N n, const Settings& settings) {
  const View &image = n.in(0), &gradient = n.in(2);
  const View filter = View::Dense(image.type, n.list(1), -1);
  const Tracks tracks = settings.TracksFor(image.shape(), filter.shape());
  Require(gradient.shape() == Sizes(settings.ResultShape(image.shape(), filter.shape(), tracks)));
  const int64_t count = filter.dims[3];
  if (!KeepsChannelsApart(settings, filter.shape())) {
    // A product for each chunk of pixels keeps its patches in the cache.
    const View patches = Patches(n, image, tracks);
    const int64_t rows = ChunkRows(patches.dims[0], std::max<int64_t>(256, 8 * count));
    const int64_t chunks = patches.dims[0] / rows;
    const View parts =
        n.builder.Product(n.builder.Reshape(patches, {chunks, rows, patches.dims[1]}).Transposed(),
                          n.builder.Reshape(gradient, {chunks, rows, count}));
    n.out() = n.builder.Reshape(n.builder.Reduce(Op::kAdd, parts, 0b1), filter.shape());
    return;
  }
  const View padded = WithMargins(n, image, tracks), planes = Planes(n, gradient, count);
  const View result = n.out() = n.builder.Allocate(image.type, filter.shape());
  for (int64_t i = 0; i < filter.dims[0]; ++i) {
    for (int64_t j = 0; j < filter.dims[1]; ++j) {
      for (int64_t k = 0; k < count; ++k) {
        const View terms = n.Map(Op::kMul, {UnderTap(padded, tracks, i, j), planes.At(0, k)});
        const View sums =
            n.builder.Reduce(Op::kAdd, n.builder.Reduce(Op::kAdd, terms, 0b10), 0b101);
        n.builder.Copy(result.At(0, i).At(0, j).At(1, k), sums.At(0, 0).At(0, 0).At(0, 0));
      }
    }
  }
}

// Whether shapes like those of the first call are quicker here than on TensorFlow's kernels.
bool IsWorthwhile(const Settings& settings, const Shape& image, const Shape& filter) {
  if (image.rank() != 4 || filter.rank() != 4 || image.size() == 0 || filter.size() == 0) {
    return false;
  }
  const double pixels = image.size() / image.dim(3), taps = filter.dim(0) * filter.dim(1);
  if (pixels * taps * std::max(filter.dim(2), image.dim(3)) > kMaxPatchElements) return false;
  if (settings.is_depthwise()) return taps * filter.dim(3) <= kMaxDepthwiseTaps;
  return taps == 1 || pixels * filter.size() <= kMaxMultiplications;
}

Rule Convolution(void (*lower)(N, const Settings&), unsigned parameters) {
  const auto prepare = [=](const Node& node) -> Lowering {
    const bool is_backward = lower == ImageGradient;
    const Wire& image = *node.inputs[is_backward ? 2 : 0];
    const Wire& filter = lower == FilterGradient ? *node.outputs[0] : *node.inputs[1];
    const Settings settings(node);
    const std::optional<Type> type = TypeOf(filter.dtype);
    // Not all of TensorFlow's kernels have dilated gradients.
    if (!settings.IsCovered() || !type || !IsReal(*type) || !image.shape_hint ||
        !filter.shape_hint || !IsWorthwhile(settings, *image.shape_hint, *filter.shape_hint) ||
        (lower != Forward && !settings.has_unit_dilations()) ||
        (is_backward ? !settings.has_unit_strides()
                     : image.shape_hint->dim(3) != filter.shape_hint->dim(2))) {
      return nullptr;
    }
    return [=](N n) { lower(n, settings); };
  };
  return {Types::kAny, prepare, parameters};
}

}  // namespace

void AddConvolutionRules(Rules& rules) {
  rules.Add({"Conv2D", "DepthwiseConv2dNative"}, Convolution(Forward, 0));
  rules.Add({"Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"},
            Convolution(ImageGradient, 0b1));
  rules.Add({"Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter"},
            Convolution(FilterGradient, 0b10));
}

}  // namespace sluice::math
