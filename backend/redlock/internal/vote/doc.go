// Package vote is the RedLock protocol, as a state machine with no I/O, no clock
// and no locking. A [Claim] is one ticket on all the nodes. Its caller tells it what
// has happened, calls [Claim.Step], and sends the requests that come back. Requests
// and answers may be lost, late or out of order.
//
// # A grant
//
// Each node keeps a queue, and lets the ticket at its head hold. That is one vote.
// Tickets take their places by their owners' clocks, so the nodes mostly agree. A
// claim is granted when a majority has answered that it holds, with one token.
//
// The claim proposes a token near its clock. A node accepts it if it is above the
// node's counter, and otherwise gives its own next one. If the majority disagrees,
// a second round makes the highest final.
//
// # Why it is safe
//
//   - Exclusion. Two majorities share a node, and a node has one writer at a time.
//     A vote counts only while it stands: from the request, for the validity, and
//     on the claim's present attempt on that node.
//   - Attempts. To give a vote back, the claim first stops counting it and raises
//     its attempt. The node lets only a later attempt drop a record, so no late
//     request takes away a vote that is counted.
//   - Token order. On the node that a grant shares with an earlier one, the earlier
//     token was recorded before this ticket began to hold. Its token there is higher,
//     and a final token is no lower.
//   - No gaps. A renewal counts only if it is confirmed before the last one has run
//     out. In a gap a rival could come and go with a higher token, and a late
//     request could then put the ticket back.
//
// model/redlock.pml checks these rules, and shows that each is needed.
//
// # Why it makes progress
//
//   - A round lasts until its answers settle it, however slow they are. No timer
//     starts it again.
//   - A claim that ends a round with a minority gives it back and keeps its place,
//     so the oldest collects them all. If that does not help, it lets the next in
//     line have its nodes, since that one may reach others.
//   - A claim that cannot reach a majority withdraws from the nodes that it reaches.
//   - A release is owed to each node until it is confirmed or the ticket has lapsed.
//   - Nothing is sent to a node that is down. It is brought up to date when it is back.
package vote
