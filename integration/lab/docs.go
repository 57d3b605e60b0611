package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// ResultsFile is where the published results are, from the repository's root.
const ResultsFile = "docs/lab/results.json"

// pages are written by hand, but for what stands between their markers.
var pages = []string{"README.md", "docs/choosing.md", "docs/lab/README.md"}

var marked = regexp.MustCompile(`(?s)<!-- lab:(\S+) -->.*?<!-- /lab -->`)

// Docs returns the content that r gives each page and picture, by path from root.
func (r *Results) Docs(root string) (map[string]string, error) {
	blocks := map[string]string{
		"matrix":    "\n\n" + r.matrix() + "\n",
		"durations": "\n\n" + r.durations() + "\n",
		"money":     "\n\n" + r.money() + "\n",
		"costs":     "\n\n" + r.costs() + "\n",
		"details":   "\n" + r.details() + "\n",
		"run":       r.run(),
	}
	for _, s := range setups {
		for _, f := range faults {
			blocks[key(s, f)] = r.Cells[key(s, f)].sentence()
		}
	}

	files := map[string]string{}
	var errs []error
	for _, path := range pages {
		page, err := os.ReadFile(filepath.Join(root, path))
		errs = append(errs, err)
		files[path] = marked.ReplaceAllStringFunc(string(page), func(old string) string {
			name := marked.FindStringSubmatch(old)[1]
			if _, ok := blocks[name]; !ok {
				errs = append(errs, fmt.Errorf("%s: unknown marker lab:%s", path, name))
			}
			return "<!-- lab:" + name + " -->" + blocks[name] + "<!-- /lab -->"
		})
	}
	for _, p := range pictures {
		if c := r.Cells[p.cell]; len(c.Trials) > 0 {
			files["docs/lab/"+strings.ReplaceAll(p.cell, "/", "-")+".svg"] = p.draw(c)
		}
	}
	return files, errors.Join(errs...)
}
