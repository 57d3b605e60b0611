package main

import (
	"fmt"
	"image/color"
	"math"
	"os"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

// The chart has the first four backends. They differ in shape as well as colour.
var marks = []draw.GlyphStyle{
	{Color: color.RGBA{213, 94, 0, 255}, Radius: 4, Shape: draw.CircleGlyph{}},
	{Color: color.RGBA{204, 121, 167, 255}, Radius: 4, Shape: draw.BoxGlyph{}},
	{Color: color.RGBA{0, 114, 178, 255}, Radius: 5, Shape: draw.PyramidGlyph{}},
	{Color: color.RGBA{0, 100, 60, 255}, Radius: 5, Shape: draw.TriangleGlyph{}},
}

// chart plots the ratios. Its own white ground keeps it readable on a dark page.
func (all results) chart(file string) error {
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	p := plot.New()
	p.Title.Text = "dlock against the best peer"
	p.X.Label.Text = "times better; left of the dashed line, a peer wins"
	p.X.Scale, p.X.Min, p.X.Max = plot.LogScale{}, 0.4, 20
	var ticks plot.ConstantTicks
	for _, x := range []float64{0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100} {
		ticks = append(ticks, plot.Tick{Value: x, Label: fmt.Sprint(x, "x")})
	}
	p.X.Tick.Marker = ticks
	titles := names(comparisons, func(g comparison) string { return g.title })
	slices.Reverse(titles)
	p.NominalY(titles...)
	p.Legend.Top, p.Legend.Padding, p.Title.Padding = true, 4, 8

	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{225}, color.Gray{225}
	tie, err := plotter.NewLine(plotter.XYs{{X: 1, Y: -0.5}, {X: 1, Y: float64(len(comparisons)) - 0.5}})
	if err != nil {
		return err
	}
	tie.Dashes = []font.Length{4, 3}
	p.Add(grid, tie)
	for i, b := range backends[:len(marks)] {
		var points plotter.XYs
		for row, g := range comparisons {
			if r, ok := g.ratio(all, b.title); ok && r.median > 0 && !math.IsInf(r.median, 0) {
				points = append(points, plotter.XY{X: r.median, Y: float64(len(comparisons)-1-row) + 0.14*(1.5-float64(i))})
			}
		}
		dots, err := plotter.NewScatter(points)
		if err != nil {
			return err
		}
		dots.GlyphStyle = marks[i]
		p.Add(dots)
		p.Legend.Add(b.title, dots)
	}

	image := vgsvg.New(620, 440)
	ground := draw.New(image)
	ground.SetColor(color.White)
	ground.Fill(ground.Path())
	p.Draw(draw.Crop(ground, 14, -14, 10, -10))
	var svg strings.Builder
	if _, err := image.WriteTo(&svg); err != nil {
		return err
	}
	// Few readers have Liberation Sans, and Arial has the same widths.
	return os.WriteFile(file, []byte(strings.ReplaceAll(svg.String(), "Liberation Sans", "Arial,sans-serif")), 0o644)
}
