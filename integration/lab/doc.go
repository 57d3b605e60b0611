// Package lab measures what each set-up does when something breaks.
//
// A column (column.go) is one lock library on one set of servers, and a cell is a
// column under one fault (fault.go). An injection (injection.go) stages the fault
// once, on real servers, under all their columns. It has several trials for each: a
// trial is a lock name that workers A and B (worker.go) compete for, each with a client
// of its own. What they believed and wrote is recorded on one clock (history.go).
//
// The tallies of those records are the results (results.go). The verdicts (check.go)
// and every table and picture (docs.go) derive from them.
package lab
