// Charts as SVG elements that need no script, font or style sheet. All text is escaped.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace reckv::bench {

// For HTML and SVG, in text and in attributes.
std::string Escape(std::string_view text);
std::string Heading(std::string_view text);
std::string Paragraph(std::string_view text);

struct Curve {
  struct Point {
    double x = 0;
    double y = 0;
    bool ringed = false;
  };

  std::string name;
  std::string color;
  bool dashed = false;
  std::vector<Point> points;
  bool marked = true;  // Whether its points get dots.
};

// x is logarithmic. y covers just the points, and is logarithmic if they differ tenfold.
struct LineChart {
  std::string title;
  std::string x_label;
  std::string y_label;
  std::vector<Curve> curves;  // With at least one point in all.
  bool x_in_gib = false;
  bool y_in_percent = false;
};

struct BarChart {
  struct Part {
    std::string name;
    std::string color;
  };
  struct Bar {
    std::string label;
    std::vector<double> values;  // One for each part.
    int group = 0;               // The bars of a group share a scale, and must be neighbours.
  };

  std::string title;
  std::string unit;
  bool same_length = false;  // Shows shares, not amounts.
  std::vector<Part> parts;
  std::vector<Bar> bars;  // At least one.
};

std::string Draw(LineChart chart);
std::string Draw(const BarChart& chart);

}  // namespace reckv::bench
