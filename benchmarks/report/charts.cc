#include "benchmarks/report/charts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "benchmarks/report/words.h"
#include "cli/json.h"

namespace reckv::bench {
namespace {

constexpr double kWidth = 760;
constexpr double kMargin = 16;
constexpr double kLetterWidth = 7.2;  // A generous guess, since the font is the reader's.
constexpr double kRowHeight = 20;

// A title, a legend, and whatever is added below them.
class Canvas {
 public:
  explicit Canvas(std::string title) : title_(std::move(title)) {
    Text(kMargin, 24, title_, R"(font-weight="bold" font-size="15")");
  }

  template <typename... Args>
  void Add(const absl::FormatSpec<Args...>& format, const Args&... args) {
    absl::StrAppendFormat(&body_, format, args...);
    body_ += '\n';
  }
  void Text(double x, double y, std::string_view text, const char* attributes = "") {
    Add(R"(<text x="%.1f" y="%.1f" %s>%s</text>)", x, y, attributes, Escape(text));
  }
  void Rule(double x1, double y1, double x2, double y2) {
    Add(R"(<path d="M%.1f %.1fL%.1f %.1f" stroke="#e2e5e9"/>)", x1, y1, x2, y2);
  }
  void AddKey(const std::string& name, const std::string& stroke) {
    const double width = 40 + kLetterWidth * name.size();
    if (key_x_ + width > kWidth) {
      key_x_ = kMargin;
      key_y_ += kRowHeight;
    }
    Add(R"(<path d="M%.1f %.1fh20" %s/>)", key_x_, key_y_ - 4, stroke);
    Text(key_x_ + 25, key_y_, name);
    key_x_ += width;
  }
  double legend_bottom() const { return key_y_ + kRowHeight; }

  std::string Finish(double height) const {
    return absl::StrFormat(
        R"(<svg viewBox="0 0 %.0f %.0f" role="img" aria-label="%s" font-family="sans-serif" font-size="12" fill="#24292f">)"
        "\n"
        R"(<rect width="100%%" height="100%%" fill="#fff"/>)"
        "\n%s</svg>\n",
        kWidth, height, Escape(title_), body_);
  }

 private:
  std::string title_;
  std::string body_;
  double key_x_ = kMargin;
  double key_y_ = 48;
};

struct Scale {
  double At(double value) const {
    const auto place = [&](double one) { return log ? std::log(std::max(one, low)) : one; };
    if (low == high) return std::midpoint(from, to);
    return std::lerp(from, to, (place(value) - place(low)) / (place(high) - place(low)));
  }

  double low;
  double high;
  double from;  // In pixels.
  double to;
  bool log = true;
};

// Round values from just below `low` to just above `high`.
std::vector<double> LogTicks(double low, double high) {
  const std::vector<double> steps =
      high / low > 1000 ? std::vector{1.0} : std::vector{1.0, 2.0, 5.0};
  std::vector<double> ticks;
  for (int power = static_cast<int>(std::floor(std::log10(low)));; ++power) {
    for (const double step : steps) {
      const double tick = step * std::pow(10, power);
      if (tick <= low) ticks.clear();
      ticks.push_back(tick);
      if (tick > high) return ticks;
    }
  }
}

// The same at even steps, of which there are about five.
std::vector<double> LinearTicks(double low, double high) {
  const double range = std::max({high - low, high / 20, 1e-3});
  double step = std::pow(10, std::floor(std::log10(range / 6)));
  for (const double factor : {2.0, 2.5, 2.0}) {
    if (range / step > 6) step *= factor;
  }
  std::vector<double> ticks;
  for (double steps = std::floor(low / step); ticks.size() < 2 || ticks.back() < high; ++steps) {
    ticks.push_back(steps * step);
  }
  return ticks;
}

std::string XText(const LineChart& chart, double x) {
  return chart.x_in_gib ? Bytes(x) : Figure(x);
}
std::string YText(const LineChart& chart, double y) {
  return Figure(y) + (chart.y_in_percent ? "%" : "");
}

std::string StrokeOf(const Curve& curve) {
  return absl::StrFormat(R"(stroke="%s" stroke-width="2"%s)", curve.color,
                         curve.dashed ? R"( stroke-dasharray="5 3")" : "");
}

void DrawCurve(const LineChart& chart, Curve curve, const Scale& x, const Scale& y,
               Canvas& canvas) {
  std::ranges::sort(curve.points, {}, &Curve::Point::x);
  std::string path;
  for (const Curve::Point& point : curve.points)
    absl::StrAppendFormat(&path, "%.1f,%.1f ", x.At(point.x), y.At(point.y));
  canvas.Add(R"(<polyline points="%s" fill="none" %s/>)", path, StrokeOf(curve));
  if (!curve.marked) return;
  for (const Curve::Point& point : curve.points) {
    const std::string at = absl::StrFormat(R"(cx="%.1f" cy="%.1f")", x.At(point.x), y.At(point.y));
    canvas.Add(R"(<circle %s r="3" fill="%s"><title>%s at %s: %s</title></circle>)", at,
               curve.color, Escape(curve.name), XText(chart, point.x), YText(chart, point.y));
    if (point.ringed)
      canvas.Add(R"(<circle %s r="8" fill="none" stroke="#cf222e" stroke-width="1.5"/>)", at);
  }
}

}  // namespace

std::string Escape(std::string_view text) {
  // Text that is not UTF-8 shows when JSON has to replace some of it.
  const bool broken = cli::StringJson(text).find("\xEF\xBF\xBD") != std::string::npos;
  std::string clean(text);
  std::ranges::replace_if(
      clean,
      [&](unsigned char byte) {
        return (byte < ' ' && byte != '\n' && byte != '\t') || (broken && byte >= 0x80);
      },
      '?');
  return absl::StrReplaceAll(
      clean, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string Heading(std::string_view text) { return "<h2>" + Escape(text) + "</h2>\n"; }
std::string Paragraph(std::string_view text) { return "<p>" + Escape(text) + "</p>\n"; }

std::string Draw(LineChart chart) {
  constexpr double kLeft = 72;
  constexpr double kRight = kWidth - 24;
  constexpr double kLeast = 1e-6;
  Canvas canvas(chart.title);
  std::set<double> xs;
  std::set<double> ys;
  for (const Curve& curve : chart.curves) {
    canvas.AddKey(curve.name, StrokeOf(curve));
    for (const Curve::Point& point : curve.points) {
      xs.insert(point.x);
      ys.insert(std::max(point.y, kLeast));
    }
  }
  const double top = canvas.legend_bottom();
  const double bottom = top + 260;
  // Zero has no place on the axis, and stands one step left of the rest.
  const double lowest =
      *xs.begin() > 0 || xs.size() == 1 ? *xs.begin() : *std::next(xs.begin()) / 2;
  const Scale x = {lowest, *xs.rbegin(), kLeft + 20, kRight - 20};
  const bool log = !chart.y_in_percent && *ys.rbegin() > 10 * *ys.begin();
  const std::vector<double> ticks = (log ? LogTicks : LinearTicks)(*ys.begin(), *ys.rbegin());
  const Scale y = {ticks.front(), ticks.back(), bottom, top, log};

  for (const double tick : ticks) {
    canvas.Rule(kLeft, y.At(tick), kRight, y.At(tick));
    canvas.Text(kLeft - 6, y.At(tick) + 4, YText(chart, tick), R"(text-anchor="end")");
  }
  double free_from = 0;
  for (const double tick : xs) {
    if (x.At(tick) < free_from) continue;
    free_from = x.At(tick) + kLetterWidth * (XText(chart, tick).size() + 2);
    canvas.Rule(x.At(tick), top, x.At(tick), bottom);
    canvas.Text(x.At(tick), bottom + 18, XText(chart, tick), R"(text-anchor="middle")");
  }
  canvas.Text(std::midpoint(kLeft, kRight), bottom + 38, chart.x_label, R"(text-anchor="middle")");
  canvas.Text(-std::midpoint(top, bottom), 22, chart.y_label,
              R"svg(text-anchor="middle" transform="rotate(-90)")svg");
  for (Curve& curve : chart.curves) DrawCurve(chart, std::move(curve), x, y, canvas);
  return canvas.Finish(bottom + 50);
}

std::string Draw(const BarChart& chart) {
  Canvas canvas(chart.title);
  for (const BarChart::Part& part : chart.parts) {
    canvas.AddKey(part.name, absl::StrFormat(R"(stroke="%s" stroke-width="10")", part.color));
  }
  const auto total_of = [](const BarChart::Bar& bar) {
    return std::accumulate(bar.values.begin(), bar.values.end(), 0.0);
  };
  double left = 0;
  std::map<int, double> largest;
  for (const BarChart::Bar& bar : chart.bars) {
    left = std::max(left, kMargin + kLetterWidth * bar.label.size());
    largest[bar.group] = std::max(largest[bar.group], total_of(bar));
  }
  const double length = std::max(kWidth - left - 130, 100.0);
  double y = canvas.legend_bottom();
  int group = chart.bars.front().group;
  for (const BarChart::Bar& bar : chart.bars) {
    if (std::exchange(group, bar.group) != bar.group) y += kRowHeight / 2;
    canvas.Text(kMargin, y + 12, bar.label);
    double x = left;
    for (size_t i = 0; i < bar.values.size(); ++i) {
      if (bar.values[i] <= 0) continue;
      const double width =
          length * bar.values[i] / (chart.same_length ? total_of(bar) : largest[bar.group]);
      canvas.Add(
          R"(<rect x="%.1f" y="%.1f" width="%.1f" height="16" fill="%s"><title>%s: %s %s</title></rect>)",
          x, y, width, chart.parts[i].color, Escape(chart.parts[i].name), Figure(bar.values[i]),
          Escape(chart.unit));
      if (chart.same_length && width > 36) {
        canvas.Text(x + width / 2, y + 12, absl::StrFormat("%.0f%%", 100 * width / length),
                    R"(text-anchor="middle" fill="#fff")");
      }
      x += width;
    }
    canvas.Text(x + 6, y + 12, Figure(total_of(bar)) + " " + chart.unit);
    y += kRowHeight;
  }
  return canvas.Finish(y + 8);
}

}  // namespace reckv::bench
