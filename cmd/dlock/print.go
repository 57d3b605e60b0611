package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/term"
)

// Names, owners and servers' errors are other people's text. All output goes
// through this file, so that none of it can drive a terminal.

// plain quotes text that could not be shown, or told apart, as it is.
func plain(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, hidden) || strings.HasPrefix(text, `"`) || text != strings.TrimSpace(text) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

func hidden(r rune) bool { return !unicode.IsGraphic(r) }

// escape writes hidden runes as JSON does. It keeps the lines.
func escape(text string) string {
	var b strings.Builder
	for _, r := range text {
		if r == '\n' || !hidden(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}

// say prints a message on standard error.
func say(format string, args ...any) {
	text := strings.ReplaceAll(fmt.Sprintf(format, args...), "\t", "  ")
	fmt.Fprintln(os.Stderr, "dlock:", escape(text))
}

var credentials = regexp.MustCompile(`://.*(@|password=).*`)

// redact is for cobra's messages, which quote a URL that was typed in the wrong place.
func redact(text string) string { return credentials.ReplaceAllString(text, "://...") }

type redacting struct{ io.Writer }

func (r redacting) Write(p []byte) (int, error) {
	_, err := io.WriteString(r.Writer, redact(string(p)))
	return len(p), err
}

func printJSON[T any](w io.Writer, value T) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		_, err = fmt.Fprintln(w, escape(string(text))) // encoding/json lets DEL and the C1 controls through
	}
	return err
}

// printJSONLine is for a stream of values.
func printJSONLine[T any](w io.Writer, value T) error {
	text, err := json.Marshal(value)
	if err == nil {
		_, err = fmt.Fprintln(w, escape(string(text)))
	}
	return err
}

func printTable(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = plain(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }
