# Questions for tickets.csv, which has a column of labels for each one.
# The examples are model-labelled: a large language model wrote the tickets and their labels.
team:
  type: choice
  instructions: Which team should handle this ticket?
  criteria:
    billing: Charges, invoices and refunds
    shipping: Deliveries and lost parcels
    technical: Bugs, crashes and logging in
refund:
  type: noul
  instructions: Is the customer asking for money back?
anger:
  type: score
  instructions: How angry is the customer?
  criteria: [Calm, Annoyed, Furious]
