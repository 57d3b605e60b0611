package lab

import (
	_ "embed"
	"fmt"
	"html"
	"strings"
)

//go:embed picture.css
var pictureCSS string

const canvasWidth = 840.0

// A canvas is an SVG picture in the making.
type canvas struct{ strings.Builder }

func newCanvas(title string, height float64) *canvas {
	c := new(canvas)
	fmt.Fprintf(c, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]v" height="%[2]v" viewBox="0 0 %[1]v %[2]v" role="img">`+
		"\n<title>%s</title>\n<style>\n%s</style>\n", canvasWidth, height, html.EscapeString(title), pictureCSS)
	c.rect("card", 0.5, 0.5, canvasWidth-1, height-1)
	c.text("title", 20, 30, title)
	return c
}

func (c *canvas) finish() string { return c.String() + "</svg>\n" }

func (c *canvas) rect(class string, x, y, width, height float64) {
	fmt.Fprintf(c, `<rect class=%q x="%.0f" y="%.0f" width="%.0f" height="%.0f" rx="3"/>`+"\n", class, x, y, width, height)
}

func (c *canvas) line(class string, x, from, to float64) {
	fmt.Fprintf(c, `<path class=%q d="M%.0f %.0fV%.0f"/>`+"\n", class, x, from, to)
}

func (c *canvas) dot(class string, x, y, radius float64) {
	fmt.Fprintf(c, `<circle class=%q cx="%.0f" cy="%.0f" r="%.0f"/>`+"\n", class, x, y, radius)
}

func (c *canvas) text(class string, x, y float64, s string) {
	fmt.Fprintf(c, `<text class=%q x="%.0f" y="%.0f">%s</text>`+"\n", class, x, y, html.EscapeString(s))
}

// slanted is text that rises to the right, for the head of a narrow column.
func (c *canvas) slanted(x, y float64, s string) {
	fmt.Fprintf(c, `<text transform="translate(%.0f %.0f) rotate(-50)">%s</text>`+"\n", x, y, html.EscapeString(s))
}
