// Command dlock-lab injects faults into real lock servers, and rewrites the
// tables and pictures of docs/choosing.md from what it saw. Run it in the
// integration module. It replaces the cells that it measures, and keeps the rest.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/dlock/dlock/integration/lab"
	"github.com/dlock/dlock/integration/testbed"
)

func main() {
	lab.ServeWorker()

	setups, faults := lab.IDs()
	plan := lab.Plan{Progress: os.Stdout}
	flag.StringVar(&plan.Setups, "setup", "", "only these `set-ups`: "+strings.Join(setups, ","))
	flag.StringVar(&plan.Faults, "fault", "", "only these `faults`: "+strings.Join(faults, ","))
	flag.IntVar(&plan.Trials, "trials", 5, "trials in each cell")
	flag.IntVar(&plan.Parallel, "parallel", 12, "cells at a time")
	render := flag.Bool("render", false, "measure nothing, and only rewrite the docs from "+lab.ResultsFile)
	flag.Parse()

	if err := run(plan, *render); err != nil {
		fmt.Fprintln(os.Stderr, "dlock-lab:", err)
		os.Exit(1)
	}
}

func run(plan lab.Plan, renderOnly bool) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q: choose cells with -setup and -fault", flag.Arg(0))
	}
	if err := plan.Validate(); err != nil {
		return err
	}
	if err := os.Chdir(".."); err != nil { // the docs' paths start at the repository's root
		return err
	}
	results, err := lab.Load(lab.ResultsFile)
	if err != nil {
		return fmt.Errorf("%w (run this in the folder integration)", err)
	}
	if !renderOnly {
		err = measure(plan, results)
	}
	return errors.Join(err, publish(results), results.Check())
}

func measure(plan lab.Plan, results *lab.Results) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := testbed.Prepare(ctx, os.Stdout); err != nil {
		return err
	}
	err := lab.Run(ctx, plan, results)
	if ctx.Err() != nil {
		return errors.New("interrupted; the finished cells are kept")
	}
	return err
}

func publish(results *lab.Results) error {
	if err := results.Save(lab.ResultsFile); err != nil {
		return err
	}
	files, err := results.Docs(".")
	if err != nil {
		return err
	}
	for path, content := range files {
		if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
			return err
		}
	}
	fmt.Println("See docs/choosing.md, and docs/lab for every cell.")
	return nil
}
